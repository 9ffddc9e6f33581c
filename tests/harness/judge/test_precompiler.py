import torch

from harness.judge.precompiler import Precompiler
from harness.judge.problem import Problem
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
    precompiler = Precompiler(Server.connection(), problem, options, torch.device("cpu"))
    precompiler.start(write("entry.py", reference, solution), None, problem.plan(options, on_gpu=False))
    precompiler.finish()
    assert len(list(tmp_path.glob("*.seen"))) == 6


def test_a_baseline_that_runs_out_of_time_is_noted_and_the_next_run_goes_on(write, reference, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    stalls = "import time\nModel.forward = lambda self, x: time.sleep(600 * (x.dtype == torch.float16)) or x"
    options = Options(dtypes=("float16", "float32"), compile_timeout=5)
    problem = Problem("p", write("reference.py", reference, stalls), options)
    precompiler, runs = (
        Precompiler(Server.connection(), problem, options, torch.device("cpu")),
        problem.plan(options, False),
    )
    precompiler.start(problem.path, "eager", runs)
    precompiler.finish()
    assert precompiler.late == {runs[0]}
