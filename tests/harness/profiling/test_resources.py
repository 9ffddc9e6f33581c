import json
import subprocess

import pytest

from harness import evaluate
from harness.build import ToolchainError, toolchain
from harness.cli.table import render
from harness.process import landlock
from harness.profiling import resources
from harness.profiling.occupancy import Multiprocessor
from harness.record import KernelTime, Record, Resources

HOPPER = Multiprocessor(threads=2048, blocks=32, registers=65536, shared_bytes=228 << 10, reserved_bytes=1024)
LISTING = """
 Function _Z4rowsIfEvPT_:
  REG:64 STACK:96 SHARED:0 LOCAL:0 CONSTANT[0]:536
 Function tuned:
  REG:32 STACK:0 SHARED:0 LOCAL:0 CONSTANT[0]:536
 Function tuned:
  REG:255 STACK:16 SHARED:0 LOCAL:0 CONSTANT[0]:536
 Function tiny:
  REG:10 STACK:0 SHARED:0 LOCAL:0 CONSTANT[0]:536
"""


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "expected"),
    [
        (256, 32, 0, (1, "threads")),
        (768, 16, 0, (0.75, "threads")),
        (32, 16, 0, (0.5, "blocks")),
        (256, 33, 0, (0.75, "registers")),
        (96, 168, 0, (12 / 64, "registers")),
        (128, 32, 57 << 10, (12 / 64, "shared memory")),
    ],
)
def test_occupancy_and_its_limit(threads, registers, shared_bytes, expected):
    assert HOPPER.occupancy(threads, registers, shared_bytes) == expected


def test_a_kernel_is_described_by_its_longest_launch_and_its_own_variant():
    def launch(name, duration, registers, blocks):
        arguments = {
            "registers per thread": registers,
            "shared memory": 64,
            "grid": [blocks, 2, 1],
            "block": [32, 4, 1],
        }
        return {"cat": "kernel", "name": name, "dur": duration, "args": arguments}

    launches = [("void rows<float>(float*)", 9, 64, 5), ("tuned", 8, 255, 7), ("tuned", 1, 32, 1), ("other", 1, 32, 1)]
    launches.append(("tiny", 1, 16, 1))
    trace = {"traceEvents": [{"name": "cudaLaunchKernel"}, *(launch(*each) for each in launches)]}
    assert resources.by_kernel(trace, LISTING, HOPPER) == {
        "void rows<float>(float*)": Resources(10, 128, 64, 96, 64, 0.5, "registers"),
        "tuned": Resources(14, 128, 255, 16, 64, 0.125, "registers"),
        "other": Resources(2, 128, 32, None, 64, 1, "threads"),
        "tiny": Resources(2, 128, 16, 0, 64, 1, "threads"),
    }


def test_resources_are_stored_and_shown():
    used = Resources(10, 128, 64, 96, 512, 0.5, "registers")
    record = Record(*"pscdlpd", kernels=[KernelTime("rows", 1, 0.5, True, used)])
    assert Record.from_dict(json.loads(json.dumps(record.to_dict()))) == record
    shown = " ".join(render([record]).split())
    assert all(words in shown for words in ("64 registers", "96 bytes", "512 bytes", "50%, limited by registers"))


def test_the_spills_of_a_binary_are_read(kernels, write, tmp_path):
    pytest.importorskip("triton")
    try:
        nvcc = toolchain.find_toolkit().nvcc
    except ToolchainError:
        pytest.skip("needs nvcc")
    subprocess.run([nvcc, "-arch=sm_90", "-c", write("k.cu", kernels), "-o", tmp_path / "k.o"], check=True)
    found = resources._USAGE.findall(resources.usage_listing([tmp_path / "k.o"]))
    assert {resources.recorded_name(symbol)[:6]: int(stack) for symbol, _, stack, _ in found} == {
        "staged": 0,
        "void s": 400,
    }


@pytest.mark.gpu
@pytest.mark.parametrize("sandbox", [False, True])
def test_a_profile_says_what_each_own_kernel_takes(two_kernels, sandbox):
    pytest.importorskip("triton")
    if sandbox and landlock.version() < landlock.LEAST_VERSION:
        pytest.skip("needs a newer Landlock")
    (record,) = evaluate(*two_kernels, profile=True, timing=False, sandbox=sandbox)
    assert record.status == "correct", record.message
    assert [kernel.resources for kernel in record.kernels if not kernel.custom] == [None]
    used = {kernel.function: kernel.resources for kernel in record.kernels if kernel.custom}
    staged, spilling = used["staged"], used["spilling"]
    assert (staged.blocks, staged.threads, staged.shared_bytes, staged.spill_bytes) == (4096, 256, 1024 + 40960, 0)
    assert staged.limited_by == "shared memory" and 0 < staged.occupancy < 1 and 8 <= staged.registers <= 32
    assert (spilling.spill_bytes, spilling.shared_bytes) == (400, 0)
