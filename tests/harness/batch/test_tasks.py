import json

import pytest

from harness.batch import tasks
from harness.errors import UsageError


def pairs(found):
    return [(task.problem, task.name) for task in found]


def test_a_kernelbench_run_is_matched_by_level_and_number(write, tmp_path):
    for name in ("level1/7_Conv", "level1/70_Pool", "level2/7_Fused"):
        write(f"bench/{name}.py", "")
    names = [f"level_{level}_problem_{number}_sample_0_kernel.py" for level, number in ((1, 7), (2, 7), (3, 7))]
    for name in names:
        write(f"run/{name}", "")
    found, strays = tasks.in_folder(tmp_path / "run", tasks.find_problems([str(tmp_path / "bench")]))
    assert (pairs(found), strays) == ([("7_Conv", names[0]), ("7_Fused", names[1])], names[2:])


def test_folders_named_after_problems_hold_their_solutions_and_helpers_are_left_out(write, tmp_path):
    for name in ("a/reference", "a/solution", "a/util", "b/reference"):
        write(f"problems/{name}.py", "")
    write("run/model/b/one.py", "import helper")
    write("run/model/b/helper.py", "")
    problems = tasks.find_problems([str(tmp_path / "problems")])
    assert list(problems) == ["a", "b"]
    assert pairs(tasks.in_folder(tmp_path / "run", problems)[0]) == [("b", "model/b/one.py")]
    assert pairs(tasks.in_folder(tmp_path / "problems", problems)[0]) == [("a", "solution.py")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bad_line_gets_its_number_and_the_rest_go_on(encoding, write, tmp_path):
    lines = [
        {"solution": "# Größe\u2028", "id": 7},
        ["solution"],
        {"solution": "", "problem": "absent"},
        {"solution": "", "id": "7"},
        {"solution": "", "reference": "pass", "problem": "inline"},
    ]
    text = "\r\n".join([*(json.dumps(line, ensure_ascii=False) for line in lines), "", "{broken"])
    (path := tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    items = list(tasks.in_lines(path, {"p": write("p.py", "")}, tmp_path / "spool"))
    errors = [str(item).split(" of ")[0] for item in items if isinstance(item, UsageError)]
    assert errors == ["line 2", "line 3", "line 4", "line 7"]
    assert pairs([items[0], items[4]]) == [("p", "7"), ("inline", "line 5")]
    assert items[0].solution.read_text(encoding="utf-8") == "# Größe\u2028"
