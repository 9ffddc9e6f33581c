"""What primitives/launch.cuh does for every launcher."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from harness.build import load_inline
from harness.build.journal import JOURNAL
from solutions.geometry import machine_of
from solutions.replay import cast
from solutions.runtime.kernel import Kernel, build_all
from solutions.runtime.plan import ROOT

SOURCE = """
using T = float;
#include "kernels/primitives/launch.cuh"

__global__ void idle() {}

KG_LAUNCHER launch(int shared_bytes) {
  start<idle>(1, 32, shared_bytes, nullptr);
  return launch_error();
}
"""


def test_one_thread_does_not_lower_the_shared_memory_that_another_was_allowed():
    options = {"no_implicit_headers": True, "is_python_module": False, "emulate": True}
    launch = ctypes.PyDLL(load_inline("idle", "", SOURCE, extra_include_paths=[str(ROOT)], **options)).launch
    launch.restype = ctypes.c_char_p
    assert launch(96 << 10) is None
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch, 64 << 10).result() is None
    assert launch(96 << 10) is None
    assert launch(1 << 20)


@pytest.mark.parametrize("judged", [False, True])
def test_builds_show_their_progress_except_to_the_harness(judged, monkeypatch, capsys):
    monkeypatch.setattr(JOURNAL, "supervised", judged)
    plan = cast.plan(torch.float32, torch.bfloat16, machine_of(torch.device("cpu")), cast.Counts(1))
    build_all([Kernel(replace(plan, constants={**plan.constants, "kJudged": judged}))], progress=True)
    assert ("building kernels" in capsys.readouterr().err) != judged
