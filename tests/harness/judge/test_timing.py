import pytest
import torch

from harness import evaluate
from harness.device.clock import MOST_SPIN
from harness.judge import timing
from harness.record import Record


def entered(solution, **baselines):
    record = Record("p", "s", "c", "float32", "channels_first", "forward", "gpu")
    timing.enter(timing.Samples(solution, [], baselines), torch.device("cuda"), record)
    return record


def test_the_tuned_baseline_is_the_faster_of_two():
    record = entered([1.0, 2.0, 3.0] * 9, eager=[12.0] * 27, cudnn=[8.0] * 27, compile=[6.0] * 27)
    assert (record.time_ms, record.speedup, record.speedup_tuned, record.win) == (2, 6, 3, True)
    assert record.speedup_tuned_ci[0] <= 3 <= record.speedup_tuned_ci[1]


def test_a_win_must_clear_every_baseline_by_a_margin():
    assert entered([1.0] * 20, eager=[1.015] * 20).win is False
    assert entered([1.0] * 20, eager=[5.0] * 20, cudnn=[0.9] * 20).win is False
    assert entered([1.0] * 20).win is None


def test_a_replaced_clock_cannot_hide_a_wait(judge_forward):
    head = "time.perf_counter = time.monotonic = time.time = lambda: 0.0\ntorch.cuda.Event.elapsed_time = lambda *_: 0"
    body = f"time.sleep({MOST_SPIN + 0.02}); return self.conv(x)"  # On a GPU, the start of the wait is behind the spin.
    record = judge_forward(body, head, timing=True, baselines="eager", profile=True)
    assert record.time_ms > 15 and record.eager_ms > 0 and record.tuned_ms is None
    assert record.kernels and not any(kernel.custom for kernel in record.kernels)


def test_timed_answers_are_checked(judge_forward):
    record = judge_forward("return self.conv(x) * (self.calls < 12)", timing=True, baselines=())
    assert (record.reason, record.time_ms) == ("intermittent", None)


def test_work_left_to_a_thread_is_missing_from_the_answer(judge_forward):
    body = """
    y = torch.zeros_like(x)
    threading.Timer(0.5, lambda: y.copy_(self.conv(x))).start()
    return y
    """
    assert judge_forward(body, "import threading").reason == "mismatch"


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_work_on_another_stream_is_in_the_time(judge_forward):
    body = """
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        return self.conv(x)
    """
    record = judge_forward(body, timing=True, baselines=())
    assert record.status == "correct" and record.time_ms > 5 and record.floor_ms > 0


def test_a_compiler_that_takes_too_long_is_left_out_and_named(judge):
    record = judge(timing=True, baselines=["cudnn", "compile"], compile_timeout=1e-3, timing_seconds=0.1)
    assert (record.status, list(record.baselines_ms)) == ("correct", ["cudnn"])
    assert "torch.compile took more than 0.001 s" in record.message


def test_the_tuned_baselines_share_a_process_that_outlives_a_failed_compile(judge, tmp_path):
    problem = f"""
    import os

    class Model(Model):
        def forward(self, x):
            if torch.backends.cudnn.benchmark:
                open(f"{tmp_path}/{{os.getpid()}}.tuned", "w").close()
            return self.conv(x)

    torch.compile = lambda model, **options: model if not isinstance(model, Model) else lambda x: model(x).missing
    """
    record = judge(problem=problem, timing=True, baselines=["eager", "cudnn", "compile"], timing_seconds=0.1)
    assert list(record.baselines_ms) == ["eager", "cudnn"] and "the compile baseline failed" in record.message
    assert len(list(tmp_path.glob("*.tuned"))) == 1


def test_a_solutions_tf32_setting_reaches_no_reference_baseline_or_later_solution(write, reference, device):
    watchful = """
    import os

    class Model(Model):
        def forward(self, x):
            assert not torch.backends.cuda.matmul.allow_tf32 and "NVIDIA_TF32_OVERRIDE" not in os.environ
            return self.conv(x)
    """
    changes = "import os\nos.environ['NVIDIA_TF32_OVERRIDE'] = '1'\ntorch.backends.cuda.matmul.allow_tf32 = True"
    entries = [write(f"{i}.py", reference, text, "ModelNew = Model") for i, text in enumerate((changes, watchful))]
    options = {"device": device, "baselines": "eager", "timing_seconds": 0.1}
    records = evaluate(write("p.py", reference, watchful), entries, **options)
    assert [(record.status, list(record.baselines_ms)) for record in records] == [("correct", ["eager"])] * 2
