import threading
from dataclasses import replace
from pathlib import Path

from harness.batch import local, work
from harness.batch.tasks import Task
from harness.judge.messages import VisibleGpu
from harness.options import Options
from harness.record import Record


def test_a_solution_is_built_for_the_kind_of_gpu_that_judges_it(monkeypatch, tmp_path):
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
    tasks = [Task("p", Path("p.py"), name, Path(name)) for name in "ab"]
    assert [outcome.error for _, outcome in local.Local(Options(), 2, tmp_path).grade(tasks)] == [None, None]
    assert built == judged and set(judged.values()) == set(gpus.values())


def test_baselines_are_not_shared_between_unlike_gpus_of_one_name():
    whole = Record(*"pscdlpd", gpu={"multiprocessors": 132})
    assert whole.run == replace(whole, solution="other").run != replace(whole, gpu={"multiprocessors": 60}).run
