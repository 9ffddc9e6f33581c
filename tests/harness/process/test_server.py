import subprocess
import sys

from harness.locate import ROOT


def test_the_server_never_asks_for_a_gpu():
    """A process that has asked cannot fork workers that use CUDA."""
    script = (
        "import torch; torch.cuda._is_compiled = lambda: True; torch._C._cuda_getDeviceCount = lambda: exit(3)\n"
        "from harness.process.server import import_entries; import_entries()"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
