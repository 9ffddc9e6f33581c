import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from harness.batch import control, local, work
from harness.batch.scheduler import Scheduler
from harness.batch.tasks import Task
from harness.errors import MachineFault, UsageError
from harness.evaluation import JudgeLost
from harness.judge.messages import VisibleGpu
from harness.options import Options
from harness.record import Record


@pytest.fixture
def grade(write, tmp_path):
    """Returns the outcomes of so many solutions to one problem."""

    def grade(count, jobs, **options):
        tasks = [Task("p", write("p.py", ""), str(index), write(f"{index}.py", "")) for index in range(count)]
        graded = dict(Scheduler(Options(**options), jobs, None, tmp_path).grade(tasks))
        assert set(graded) == set(tasks) and [outcome.error for outcome in graded.values()] == [None] * count
        return list(graded.values())

    return grade


def test_a_solution_is_built_for_the_kind_of_gpu_that_judges_it(monkeypatch, grade):
    gpus, built, judged = {"0": (8, 0), "1": (9, 0)}, {}, {}
    both_at_work = threading.Barrier(2, timeout=60)

    def build(entry, request, kind):
        built[request.job.solutions] = request.capability
        return ()

    def judge(job, options):
        judged[job.solutions] = gpus[job.environment["CUDA_VISIBLE_DEVICES"]]
        both_at_work.wait()
        return work.Outcome()

    monkeypatch.setattr(local, "visible_gpus", lambda: [VisibleGpu(*each) for each in gpus.items()])
    monkeypatch.setattr(work, "messages", build)
    monkeypatch.setattr(work, "judge", judge)
    grade(2, jobs=2)
    assert built == judged and set(judged.values()) == set(gpus.values())


def test_baselines_are_not_shared_between_unlike_gpus_of_one_name():
    whole = Record(*"pscdlpd", gpu={"multiprocessors": 132})
    assert whole.run == replace(whole, solution="other").run != replace(whole, gpu={"multiprocessors": 60}).run


@pytest.fixture
def grade_on_one_gpu(monkeypatch, grade):
    """Grades solutions of one problem. Returns their statuses, and how many others each call of `judge` found there."""

    def grade_on_one_gpu(judge, count, **options):
        present, calls = set(), []

        def counted(job, options):
            present.add(job.solutions)
            calls.append(len(present) - 1)
            try:
                status, share = judge(len(calls))
                return work.Outcome([Record(*"pscdlpd", status=status)], memory_share=share)
            finally:
                present.remove(job.solutions)

        monkeypatch.setattr(local, "visible_gpus", lambda: [VisibleGpu("0", (9, 0))])
        monkeypatch.setattr(local.landlock, "require", lambda: None)
        monkeypatch.setattr(work, "build", lambda *arguments: None)
        monkeypatch.setattr(work, "judge", counted)
        return [outcome.records[0].status for outcome in grade(count, jobs=4, **options)], calls

    return grade_on_one_gpu


@pytest.mark.parametrize(
    ("share", "options", "together"), [(0.01, {}, 4), (0.2, {}, 2), (0.3, {}, 1), (0.01, {"sandbox": True}, 4)]
)
def test_solutions_share_a_gpu_as_far_as_their_problems_memory_allows(grade_on_one_gpu, share, options, together):
    all_there = threading.Barrier(together, timeout=20)

    def judge(turn):
        if turn > 2:
            all_there.wait()
        time.sleep(0.02)
        return "incorrect" if turn == 1 else "correct", share

    _, company = grade_on_one_gpu(judge, 6, **options)
    assert company[:3] == [0, 0, 0] and max(company) == together - 1


@pytest.mark.parametrize("in_company", [("runtime_error", 0.01), ("timeout", 0.01), ("incorrect", 1.0)])
def test_a_verdict_that_others_on_the_gpu_may_have_caused_is_settled_alone(grade_on_one_gpu, in_company):
    all_there = threading.Barrier(2, timeout=20)

    def judge(turn):
        if turn in (2, 3):
            all_there.wait()
            return in_company
        time.sleep(0.02)
        return "correct", 0.01

    statuses, company = grade_on_one_gpu(judge, 3)
    assert statuses == ["correct"] * 3 and company[3:] == [0, 0]


def test_the_reference_gives_the_baselines_and_the_memory_while_the_first_solutions_build(monkeypatch, grade):
    measured, all_there, given = threading.Event(), threading.Barrier(3, timeout=20), []

    def judge(job, options):
        if job.solutions[0].parent.name == "control":
            assert not options.require_custom
            measured.set()
        else:
            given.append((job.baselines, options.require_custom))
            all_there.wait()
        return work.Outcome([Record(*"pscdlpd", status="correct")], {"run": {"eager": [1.0]}}, memory_share=0.01)

    monkeypatch.setattr(local, "visible_gpus", lambda: [VisibleGpu("0", (9, 0))])
    monkeypatch.setattr(work, "build", lambda *arguments: measured.wait(20))
    monkeypatch.setattr(work, "judge", judge)
    grade(9, jobs=3, require_custom=True)
    assert given == [({"run": {"eager": [1.0]}}, True)] * 9


def test_a_reference_with_a_helper_passes_as_its_own_solution(tmp_path):
    (folder := tmp_path / "problem").mkdir()
    (folder / "scale.py").write_text("SCALE = 3")
    (folder / "reference.py").write_text(
        "import torch\nfrom scale import SCALE\n"
        "class Model(torch.nn.Module):\n    def forward(self, x):\n        return SCALE * x\n"
        "def get_inputs():\n    return [torch.randn(8)]\n"
        "def get_init_inputs():\n    return []\n"
    )
    job = control.job_of(Task("p", folder / "reference.py", "s", Path("s.py")), tmp_path)
    outcome = work.judge(job, control.options_of(Options(require_custom=True, baselines="eager", timing_seconds=0.1)))
    (record,) = outcome.records
    assert record.status == "correct" and list(outcome.baselines[record.run]) == ["eager"]


@pytest.mark.parametrize(("kind", "attempts"), [(UsageError, 1), (MachineFault, 2), (JudgeLost, 4)])
def test_an_error_is_tried_again_as_far_as_it_may_pass(kind, attempts, monkeypatch):
    calls = []

    def judged(job, options):
        calls.append(job)
        raise kind("the cause")

    monkeypatch.setattr(work, "judged", judged)
    assert work.judge(None, Options()).error == "the cause" and len(calls) == attempts
