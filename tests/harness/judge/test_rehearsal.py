import torch

from harness.judge.problem import Problem
from harness.judge.rehearsal import Rehearsal
from harness.options import Options
from harness.process.worker import Server


def test_helpers_call_the_model_for_each_run_and_survive_its_errors(write, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2})
    solution = f"""
    class ModelNew(Model):
        def forward(self, x):
            open(f"{tmp_path}/{{x.dtype}} {{x.requires_grad}}.seen", "w").close()
            raise ValueError
    """
    options = Options(dtypes=("float32", "float16", "float64"), backward=True)
    problem = Problem("p", write("reference.py", reference), options)
    rehearsal = Rehearsal(Server.connection(), problem, options, torch.device("cpu"))
    rehearsal.start(write("entry.py", reference, solution), None, problem.plan(options, on_gpu=False))
    rehearsal.finish()
    assert len(list(tmp_path.glob("*.seen"))) == 6


def test_a_baseline_that_runs_out_of_time_is_noted_and_the_next_run_goes_on(write, reference, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    stalls = "import time\nModel.forward = lambda self, x: time.sleep(600 * (x.dtype == torch.float16)) or x"
    options = Options(dtypes=("float16", "float32"), compile_timeout=5)
    problem = Problem("p", write("reference.py", reference, stalls), options)
    rehearsal, runs = (
        Rehearsal(Server.connection(), problem, options, torch.device("cpu")),
        problem.plan(options, False),
    )
    rehearsal.start(problem.path, "eager", runs)
    rehearsal.finish()
    assert rehearsal.late == {runs[0]}
