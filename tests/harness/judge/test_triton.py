"""Triton compiles without a GPU if it is told the target, so only the tests that launch need one."""

import pytest

from harness import evaluate
from harness.process import landlock

pytest.importorskip("triton")

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x + x

get_inputs, get_init_inputs = lambda: [torch.randn(1000)], list
"""
SOLUTION = """import time, torch, triton
import triton.language as tl

@triton.jit
def twice(value):
    return value + value

@triton.jit
def doubled(x, y, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, twice(tl.load(x + i, i < count)), i < count)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        doubled[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
        return y
"""
COMPILES = """
source = triton.compiler.ASTSource(doubled, dict(x="*fp32", y="*fp32", count="i32", BLOCK="constexpr"), dict(BLOCK=256))
triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32))
"""
SLOWLY = "triton.knobs.compilation.listener = lambda **event: time.sleep(60)\n"


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [("value + value", "value + missing", 6, "missing is not defined"), ("arange(0,", "arange(1,", 10, "power of 2")],
)
def test_a_compile_error_names_and_quotes_the_line(right, wrong, line, words, device):
    source = SOLUTION.replace(right, wrong) + COMPILES * (device == "cpu")
    (record,) = evaluate(PROBLEM, source, device=device, timing=False)
    assert (record.status, record.reason) == ("build_error", "compile_error"), record.message
    assert all(each in record.message for each in (f"solution.py:{line}: error", words, source.split("\n")[line - 1]))


def test_compiling_counts_against_the_limit_of_builds(device):
    source = SOLUTION + SLOWLY + COMPILES * (device == "cpu")
    (record,) = evaluate(PROBLEM, source, device=device, timing=False, build_timeout=1)
    assert record.reason == "build_timeout", record.message


@pytest.mark.gpu
@pytest.mark.parametrize("sandbox", [False, True])
def test_its_kernels_are_custom(sandbox):
    if sandbox and landlock.version() < landlock.LEAST_VERSION:
        pytest.skip("needs a newer Landlock")
    (record,) = evaluate(PROBLEM, SOLUTION, timing=False, require_custom=True, profile=True, sandbox=sandbox)
    assert (record.status, record.custom_share) == ("correct", 1), record.message
    (kernel,) = record.kernels
    assert (kernel.name, kernel.resources.blocks, kernel.resources.threads) == ("doubled", 4, 128)
    assert kernel.resources.spill_bytes == 0
