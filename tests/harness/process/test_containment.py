import psutil
import pytest

from harness.evaluation import evaluate

ENDINGS = {
    "crashed": "import ctypes; ctypes.string_at(0)",
    "exited": "os._exit(0)",
    "exception": "sys.exit(0)",
    "output_limit": "while True: print('x' * 99999)",
    "out_of_memory": "torch.empty(1 << 46, device=x.device)",
}


@pytest.mark.parametrize("reason", ENDINGS)
def test_each_ending_has_its_reason(judge_forward, reason):
    record = judge_forward(ENDINGS[reason])
    assert (record.status, record.reason) == ("runtime_error", reason), record.message


def test_a_hang_times_out_and_leaves_no_process(judge_forward, tmp_path):
    body = f"""
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open("{tmp_path}/pids", "w").write(f"{{os.getpid()}} {{daemon.pid}}")
    time.sleep(600)
    """
    assert judge_forward(body, "import subprocess", timeout=15).status == "timeout"
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_one_solution_does_not_touch_the_next(write, reference):
    texts = {
        "syntax_error": "def (",
        "import_error": "import a_module_that_is_missing",
        "crashed": "import os; torch.conv2d = None; os.abort()",
        "source_too_large": "#" * (3 << 20),
        "constructor_error": "class ModelNew(nn.Module): pass",
        "ok": "ModelNew = Model",
    }
    solutions = [write(f"{reason}.py", reference, text) for reason, text in texts.items()]
    assert [record.reason for record in evaluate(write("p.py", reference), solutions, timing=False)] == list(texts)
