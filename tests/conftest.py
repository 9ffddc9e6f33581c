import gc
from pathlib import Path

import pytest
import torch

from harness.options import Options
from harness.problem.locate import ROOT

gc.set_threshold(50_000)  # Tracing and planning make millions of small objects, and most die young.


def pytest_addoption(parser):
    add = parser.getgroup("leaderboard", "tests/leaderboard").addoption
    add("--store", action="store_true", help="store the run in results/, and render LEADERBOARD.md")
    add("--only-stale", action="store_true", help="leave out the rows that are stored for this device and not stale")
    add("--timing-seconds", type=float, default=0.5, help="for one run's rounds, as in harness.eval")
    add("--compile-timeout", type=float, default=Options.compile_timeout, help="as in harness.eval")
    add("--leaderboard-root", type=Path, default=ROOT, help="the folder of problems/ and results/")


def pytest_ignore_collect(collection_path, config):
    """The leaderboard runs only if it is named, or with --benchmark-only."""
    return (collection_path == ROOT / "tests" / "leaderboard" and not config.getoption("benchmark_only")) or None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def tf32_as_installed(monkeypatch):
    """The judge sets this for its whole process, and some tests run its parts in theirs."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """CUDA source runs under emulation on the CPU."""
    return request.param
