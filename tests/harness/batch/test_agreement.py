"""A report gives the figures with which the last batch ended. A grader that runs nothing keeps these tests quick."""

import json
from dataclasses import asdict

import pytest

from harness.batch import __main__ as command
from harness.batch.work import Outcome
from harness.problem.source import source_hash
from harness.record import Record
from harness.report import runs


@pytest.fixture
def batch(write, tmp_path, monkeypatch, capsys):
    """Returns the statuses and how many solutions were graded. A solution's text is a comment with its status."""
    graded = []

    class Grader:
        on_gpu = False

        def __init__(self, *_):
            graded.clear()

        def close(self):
            pass

        def grade(self, tasks):
            for task in tasks:
                graded.append(task)
                status = task.solution.read_text().removeprefix("# ")
                record = Record(task.problem, *"scdlpd", status=status, reference_hash=source_hash(task.reference))
                yield task, Outcome(error="the disk is full") if status == "fault" else Outcome([record])

    def batch(*lines, problems=("p",), flags=(), agrees=True):
        given = write("in.jsonl", *(json.dumps({"solution": f"# {status}"} | keys) for status, keys in lines))
        paths = [write(f"{name}.py", f"# {name.lower()}") for name in problems]
        command.main([*map(str, [*paths, "--solutions", given, "--out", tmp_path / "out", "--json", *flags])])
        summary = json.loads(capsys.readouterr().out)
        report = runs.Report.of("", runs.read(tmp_path / "out", None), [])
        assert (json.loads(json.dumps(asdict(report.all))).items() <= summary.items()) == agrees
        assert len(report.problems) == report.all.problems
        return report.all.statuses, len(graded)

    monkeypatch.setattr(command, "Scheduler", Grader)
    return batch


RIGHT, WRONG = ("correct", {"id": "a"}), ("incorrect", {"id": "b"})
BOTH = {"correct": 1, "incorrect": 1}


def test_a_solution_is_renamed_taken_away_and_put_back(batch):
    assert batch(RIGHT, WRONG) == (BOTH, 2)
    assert batch(RIGHT, ("incorrect", {"id": "c"})) == (BOTH, 1)
    assert batch(RIGHT) == ({"correct": 1}, 0)
    assert batch(RIGHT, WRONG) == (BOTH, 0)
    assert batch(RIGHT, ("fault", {"id": "b"})) == ({"correct": 1}, 1)


def test_a_problem_is_renamed_or_its_reference_changes(batch):
    batch(RIGHT, WRONG)
    assert batch(RIGHT, WRONG, problems=["P"]) == (BOTH, 2)
    for reference in ("# one", "# two"):
        assert batch(RIGHT, ("incorrect", {"reference": reference}), problems=["P"]) == (BOTH, 1)


def test_two_references_under_one_name_are_two_problems(batch):
    first, second = (
        (status, {"id": 0, "problem": "p", "reference": f"# {status}"}) for status in ("correct", "incorrect")
    )
    batch(first)
    assert batch(first, second) == (BOTH, 1)
    assert batch(first, second) == (BOTH, 0)
    assert batch(second) == ({"incorrect": 1}, 0)


def test_a_problem_gets_a_solution_and_loses_it(batch):
    lines = ("correct", {"problem": "p"}), ("correct", {"problem": "q"})
    for count, flags in ((1, ["--kernelbench"]), (2, ["--kernelbench"]), (1, ["--kernelbench"]), (1, [])):
        assert batch(*lines[:count], problems="pq", flags=flags)[0] == {"correct": count}


def test_verdicts_on_other_problems_stay_in_the_report(batch):
    batch(RIGHT)
    assert batch(WRONG, problems=["q"], agrees=False) == (BOTH, 1)


def test_a_verdict_holds_unless_a_flag_asks_for_the_other_confinement(batch):
    flags = (["--no-sandbox"], [], ["--sandbox"], [], ["--no-sandbox"])
    assert [batch(RIGHT, flags=each)[1] for each in flags] == [1, 0, 1, 0, 0]
