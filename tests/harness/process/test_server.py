import subprocess
import sys

from harness.problem.locate import ROOT


def test_the_server_never_asks_for_a_gpu():
    """A process that has asked cannot fork workers that use CUDA."""
    script = (
        "import torch; torch.cuda._is_compiled = lambda: True; torch._C._cuda_getDeviceCount = lambda: exit(3)\n"
        "from harness.process.server import import_entries; import_entries()"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_bytecode_that_torch_lacks_is_kept_in_the_cache(write, tmp_path):
    write("torch.py", "")
    script = "from harness.process.server import keep_bytecode; keep_bytecode(); import torch"
    environment = {"PYTHONPATH": str(tmp_path), "KERNELGAUGE_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-B", "-c", script], cwd=ROOT, env=environment, check=True)
    assert [path.is_relative_to(tmp_path / "cache") for path in tmp_path.rglob("torch.*.pyc")] == [True]
