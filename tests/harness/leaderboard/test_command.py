import csv
import io
from dataclasses import replace

from harness import leaderboard
from harness.problem.locate import ROOT
from harness.problem.source import source_hash
from harness.record import Record
from harness.scoring import results

ROW = Record("p", "solution.py", "a", "float32", "channels_first", "forward", "GPU 1", time_ms=1.0, speedup_tuned=8.0)


def add(root, *records):
    (root / "new.jsonl").write_text("".join(f"{record.to_json()}\n" for record in records))
    assert leaderboard.main(["--root", str(root), "--add", str(root / "new.jsonl")]) == 0
    return (root / "LEADERBOARD.md").read_text()


def test_the_stored_runs_open_and_agree_with_the_page():
    assert results.load(ROOT / "results")
    assert leaderboard.main(["--root", str(ROOT), "--check"]) == 0


def test_partial_runs_merge_and_losses_show(tmp_path):
    add(tmp_path, ROW, replace(ROW, case="b"))
    new = [replace(ROW, case="b", speedup_tuned=0.5), replace(ROW, device="GPU 2")]
    page = add(tmp_path, *new)
    assert results.load(tmp_path / "results") == [ROW, *new]
    assert "| 2 of 2 | - | 2.00x | - | **0.50x** (b, float32) |" in page and "## GPU 2" in page
    assert "| 2.00x | - | 50% | 50% | 50% | **0.50x** (b, float32, first, forward) |" in page


def test_a_floor_that_its_time_has_disproved_is_left_out(tmp_path):
    assert add(tmp_path, replace(ROW, floor_share=1.04)).count("| 104% |") == 3
    assert "338%" not in add(tmp_path, replace(ROW, floor_share=3.38))


def test_each_level_has_a_table(tmp_path, write):
    write("problems/block/reference.py", "LEVEL = 2")
    first, second = add(tmp_path, ROW, replace(ROW, problem="block")).split("### Level 1")[1].split("### Level 2")
    assert "| p |" in first and "| block |" not in first and "| block |" in second


def test_a_failure_shows_as_plain_text_and_leaves_no_mean(tmp_path):
    failed = replace(ROW, case="b", status="incorrect", reason="mismatch", message="a|b\n<i>", speedup_tuned=None)
    page = add(tmp_path, ROW, failed)
    assert "| 1 of 2 | - | - |" in page and r"a\|b \<i\>" in page


def test_a_change_to_a_named_source_file_makes_a_row_stale(tmp_path, write):
    solution = write("problems/p/solution.py", "SOURCE = 'kernel.cu'")
    write("problems/p/kernel.cu", "// one")
    assert "1 stale" not in add(tmp_path, replace(ROW, source_hash=source_hash(solution)))
    write("problems/p/kernel.cu", "// two")
    assert leaderboard.main(["--root", str(tmp_path), "--check"]) == 1
    leaderboard.write(tmp_path)
    assert "1 stale" in (tmp_path / "LEADERBOARD.md").read_text()


def test_a_run_with_no_times_adds_no_table_of_dashes(tmp_path):
    add(tmp_path, ROW)
    page = add(tmp_path, replace(ROW, device="cpu", time_ms=None, speedup_tuned=None))
    assert "| p | 1 of 1 |\n" in page and "| a | float32 | correct |\n" in page


def test_a_chart_is_drawn_with_plain_names_and_is_checked(tmp_path):
    assert "(results/gpu-1.svg)" in add(tmp_path, replace(ROW, problem="$x^$ <b>"))
    chart = tmp_path / "results" / "gpu-1.svg"
    old = chart.read_text()
    assert "$x^$ &lt;b&gt;" in old
    add(tmp_path, replace(ROW, case="b"))
    chart.write_text(old)
    assert leaderboard.main(["--root", str(tmp_path), "--check"]) == 1


def test_csv_holds_no_formula(tmp_path, capsys):
    add(tmp_path, replace(ROW, case="=1+1", message='a,"b"\nc'))
    assert leaderboard.main(["--root", str(tmp_path), "--csv"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["case"], row["message"], row["time_ms"], row["speedup"]) == ("'=1+1", 'a,"b"\nc', "1.0", "")


def test_a_bad_line_is_named_and_nothing_is_stored(tmp_path, write, capsys):
    path = write("new.jsonl", ROW.to_json(), '{"format": 2}')
    assert leaderboard.main(["--root", str(tmp_path), "--add", str(path)]) == 2
    assert "line 2" in capsys.readouterr().err and not (tmp_path / "results").exists()
