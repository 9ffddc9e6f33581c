import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.cli import spreadsheet
from harness.problem.locate import ROOT
from harness.report.__main__ import main


@pytest.fixture
def run(tmp_path):
    def run(name, *lists):
        (tmp_path / name).write_text("".join(f"{record.to_json()}\n" for records in lists for record in records))
        return tmp_path / name

    return run


@pytest.fixture
def report(capsys):
    def report(*words, status=0):
        assert main([*map(str, words)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in words else out

    return report


def test_levels_problems_reasons_and_groups(run, report, records_of):
    first = records_of({"10_b": [3.0, "incorrect"], "2_a": ["build_error", "incorrect"]}, level=1)
    records = [*first, *records_of({"=c": [0.5, 1.5]}, level=2)]
    path = run("run", [replace(record, extra={"turn": index % 2}) for index, record in enumerate(records)])
    (found,) = report(path, "--json", "--by", "turn")["runs"]
    assert {name: each["pass_at"]["1"] for name, each in found["levels"].items()} == {"1": 0.25, "2": 1}
    assert list(found["problems"]) == ["level1/2_a", "level1/10_b", "level2/=c"]
    assert found["all"]["reasons"] == {"some_incorrect": 2, "some_build_error": 1}
    assert [each["pass_at"]["1"] for each in found["groups"].values()] == pytest.approx([2 / 3, 1 / 3])
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(report(path, "--csv")))}
    assert [rows["level1/2_a"][title] for title in ("compiled", "pass@2", "fast_1 eager")] == ["0.5", "0.0", "0.0"]
    line = next(line for line in report(path, "--level", 1).splitlines() if line.startswith("level1/10_b"))
    assert line.split()[1:] == ["2", "100.0%", "50.0%", "100.0%", "50.0%", "50.0%", "0.0%", "3.00x"]
    assert "choose from turn" in report(path, "--by", "model", status=2)


def test_only_the_last_whole_verdict_counts_while_a_batch_is_writing(run, report, records_of):
    old = records_of({"a": ["incorrect"], "b": [{"status": "build_error", "reason": "no_solution"}]}, batch_key="old")
    unfinished = records_of({"a": ["timeout"]}, batch_key="newest", batch_records=2)
    path = run("run", [old[0], replace(old[1], solution="")], records_of({"a": [2.0], "b": [2.0]}), unfinished)
    path.write_text(path.read_text() + unfinished[0].to_json()[:99])
    before, found = path.read_text(), report(path, "--json")["runs"][0]["all"]
    assert (found["statuses"], found["without_solution"], path.read_text()) == ({"correct": 2}, 0, before)


def test_two_runs_show_what_was_won_and_lost(run, report, records_of):
    def results(solved, speedup):
        return {f"p{index}": [speedup if index in solved else "incorrect"] for index in range(40)}

    first = run("first", records_of(results(range(10), 1.5) | {"alone": [1.0], "open": [1.0]}))
    second = run("second", records_of(results(range(1, 26), 3.0) | {"open": ["not_judged"]}))
    found = report(first, second, "--json")["comparison"]
    assert (len(found["won"]), found["lost"], found["only_in_first"]) == (16, ["p0"], ["alone", "open"])
    assert found["sign_test_p"] == pytest.approx(2 * 18 / 2**17)
    change = found["changes"]["pass@1"]
    assert change["difference"] == 0.375 and change["interval"] == pytest.approx(
        [0.375 - 0.165, 0.375 + 0.165], abs=0.03
    )
    assert found["speed"]["ratio"] == pytest.approx(2) and len(found["speed"]["faster"]) == 9
    assert "Lost 1: p0" in report(first, second)
    same = report(first, first, "--json")["comparison"]
    assert not same["won"] and not same["speed"]["faster"] and same["changes"]["pass@1"]["difference"] == 0


def test_a_run_that_was_not_timed_has_not_lost_its_speed(run, report, records_of):
    paths = run("timed", records_of({"a": [2.0]})), run("untimed", records_of({"a": [{}]}))
    changes = report(*paths, "--json")["comparison"]["changes"]
    assert list(changes) == ["compiled", "pass@1"] and changes["pass@1"]["interval"] is None


def test_kernelbenchs_file_and_the_plot(run, report, records_of, tmp_path):
    records = records_of({"7_Conv": [2.0, "build_error"]}, level=1)
    records = [replace(r, solution=f"level_1_problem_7_sample_{n}_kernel.py") for n, r in enumerate(records, 4)]
    path, out = run("run", records, records_of({"7_Other": [1.0]}, level=2)), tmp_path / "eval_results.json"
    assert "--level" in report(path, "--eval-results", out, status=2)
    report(path, "--eval-results", out, "--level", 1, "--plot", tmp_path / "fast.png")
    keys = ("sample_id", "compiled", "correctness", "runtime")
    found = {
        number: [[each[key] for key in keys] for each in samples]
        for number, samples in json.loads(out.read_text()).items()
    }
    assert found == {"7": [[0, True, True, 0.5], [1, False, False, -1]]}
    assert (tmp_path / "fast.png").read_bytes().startswith(b"\x89PNG")
    assert "overwritten" in report(path, "--eval-results", path, "--level", 1, status=2)


@pytest.mark.parametrize(("text", "words"), [("", "holds no record"), ("[1]\n", "line 1"), (None, "cannot be read")])
def test_another_kind_of_file_is_named(text, words, tmp_path, write, report):
    assert words in report(tmp_path / "absent" if text is None else write("run", text), status=2)


def test_released_records_and_the_leaderboards_are_read(report):
    for path in (*ROOT.glob("tests/released/**/*.jsonl"), *ROOT.glob("results/avg_pool3d/*.jsonl")):
        if path.read_text().startswith('{"format"'):
            assert report(path, "--json")["runs"][0]["all"]["pass_at"]["1"] > 0


def test_each_exported_problem_has_the_sample_0_that_kernelbench_reads(run, report, records_of, tmp_path):
    given = {"1_a": [2, 1.0, 4], "2_b": [0, 2], "3_c": [None, 7]}
    records = records_of({name: [{"extra": {"sample_id": n}} for n in numbers] for name, numbers in given.items()})
    report(run("run", records), "--eval-results", out := tmp_path / "out.json")
    found = [[each["sample_id"] for each in samples] for samples in json.loads(out.read_text()).values()]
    assert found == [[1, 0, 3], [0, 2], [0, 1]]


def test_a_full_disk_leaves_a_file_as_it_was(run, records_of, write, tmp_path):
    path, out = run("run", records_of({"1_a": [2.0]})), write("out/results.json", "earlier")
    program = "from resource import *; setrlimit(RLIMIT_FSIZE, (20, 20)); import harness.report.__main__ as m; m.main()"
    words = [sys.executable, "-B", "-c", program, path, "--eval-results", out]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert "results.json cannot be written" in done.stderr
    assert (out.read_text(), os.listdir(out.parent)) == ("earlier", ["results.json"])


def test_a_file_is_replaced_behind_its_link_and_keeps_its_mode(run, report, records_of, write, tmp_path):
    (target := write("target.json", "earlier")).chmod(0o600)
    (link := tmp_path / "link.json").symlink_to(target)
    report(run("run", records_of({"1_a": [2.0]})), "--eval-results", link)
    assert (list(json.loads(target.read_text())), target.stat().st_mode & 0o777) == (["1"], 0o600)


def test_csv_shows_control_characters_as_escapes(run, report, records_of):
    path = run("run", records_of({"=a\x1b[2J\r\n\x9b\ud800": [2.0]}, extra={"model": "\x07\u202e"}))
    names = [row["name"] for row in csv.DictReader(io.StringIO(report(path, "--csv", "--by", "model")))]
    assert names == ["", r"model=\x07\u202e", r"'=a\x1b[2J\r\n\x9b\ud800"]
    assert spreadsheet.render([{"message": "-\x1b\n"}]) == 'message\r\n"\'-\\x1b\n"\r\n'


def test_any_number_of_runs_are_ranked_on_the_problems_that_all_have(run, report, records_of, tmp_path):
    def results(fast, slow, only_pytorch=0):
        each = [2.0] * fast + [0.5] * slow + [{"speedup": 0.9, "custom_share": 0.0}] * only_pytorch
        each += ["incorrect"] * (40 - len(each))
        return records_of({f"p{index}": [result] for index, result in enumerate(each)}, custom_share=1.0)

    given = {"wrapper": results(0, 0, 40), "best": results(20, 0), "twin": results(10, 5), "other": results(10, 1, 4)}
    paths = [run(name, records) for name, records in given.items()]
    paths.append(run("wrong", results(0, 0), records_of({"its_own": [9.0]})))
    found = report(*paths, "--json", "--plot", tmp_path / "plot.svg")["ranking"]
    ranks = [(each["rank"], os.path.basename(each["name"])) for each in found["entries"]]
    assert ranks == [(1, "best"), (2, "twin"), (2, "other"), (4, "wrapper"), (5, "wrong")]
    assert (found["problems"], found["left_out"], found["ranked_by"]) == (40, 1, ["fast_1 eager", "pass@1"])
    assert [each["rates"]["only PyTorch"]["share"] for each in found["entries"]] == [0, 0, 0.1, 1, 0]
    assert found["entries"][0]["rates"]["fast_1 eager"]["interval"] == pytest.approx([0.345, 0.655], abs=0.02)
    plot = (tmp_path / "plot.svg").read_text()
    assert all(words in plot for words in ("only PyTorch", "wrapper", "over eager PyTorch"))
    lines = report(*paths).splitlines()
    assert len(lines) == 8 and "1 other problem(s) are left out" in lines[0] and "50.0% (35.0 to 65.0)" in lines[3]


def test_a_ranking_claims_nothing_that_was_not_measured(run, report, records_of):
    refused = {"status": "incorrect", "reason": "not_custom", "custom_share": 0.0}
    paths = run("timed", records_of({"a": [2.0, refused]})), run("untimed", records_of({"a": [{}]}))
    found = report(*paths, "--json")["ranking"]
    untimed, timed = (each["rates"] for each in found["entries"])
    assert found["ranked_by"] == ["pass@1"] and list(untimed) == ["compiled", "pass@1"]
    assert timed["only PyTorch"]["share"] == 0.5 and untimed["pass@1"]["interval"] is None
    assert "no ranking" in report(*paths, run("apart", records_of({"b": [2.0]})), "--markdown")


def test_the_leaderboard_of_models_shows_their_names_as_text(run, report, records_of):
    names = {"a|b\n# `c` <img>": 3.0, "https://x.invalid": 0.5}
    path = run("run", records_of({"p": [{"speedup": s, "extra": {"model": name}} for name, s in names.items()]}))
    rows = [line[2:-2].split(" | ") for line in report(path, "--by=model", "--markdown").splitlines() if "|" in line]
    assert rows[0] == ["rank", "name", "solutions", "compiled", "pass@1", "fast_1 eager", "mean eager"]
    assert rows[2] == ["1", r"`` model=a\x7cb\n# `c` <img> ``", "1", "100.0%", "100.0%", "100.0%", "3.00x"]
    assert rows[3][:2] == ["2", "`model=https://x.invalid`"]
