"""Triton's kernels get the verdict of a GPU. Without one, they run through its interpreter."""

import textwrap

import pytest
import torch

from harness import evaluate
from harness.evaluation import judged, messages
from harness.judge.messages import BuildRequest, End
from harness.options import Options
from harness.problem.locate import Job

pytest.importorskip("triton")

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

get_inputs, get_init_inputs = lambda: [torch.randn(30, 30)], list
"""
SOLUTION = """import torch, triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def half(value):
    return value / 2

{head}
@triton.jit
def tile(x, y, n, BLOCK: tl.constexpr):
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = row * n + column, (row < n) & (column < n)
    value = tl.load(x + at, inside, other=0.0)
{body}
    tl.store(y + at, value, inside)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        assert x.is_cuda
        y = torch.empty(x.shape, device="cuda")
        {launch}
        return y
"""
LAUNCH = "tile[(1,)](x, y, len(x), BLOCK=32)"


@pytest.fixture
def judge_tile(device):
    def judge_tile(reference, body, head="", launch=LAUNCH, **options):
        source = SOLUTION.format(head=head, body=textwrap.indent(textwrap.dedent(body), " " * 4), launch=launch)
        return evaluate(PROBLEM.format(reference), source, device=device, timing=False, stress=False, **options)[0]

    return judge_tile


def test_a_right_kernel_is_correct_and_custom(judge_tile, device):
    """It has each thing on which the interpreter alone would differ from the compiler."""
    body = """
    inside = row < n and not column >= n
    value = max(libdevice.tanh(half(value)), -0.25) + value.sum(1)[:, None] + tl.max(value * value, 0)[None, :]
    for step in range(-3, -2):
        value += step // 2
    """
    reference = "(x / 2).tanh().clamp(min=-0.25) + x.sum(1, True) + (x * x).amax(0) - 1"
    record = judge_tile(reference, body, require_custom=True)
    assert (record.status, record.custom_share, record.emulated) == ("correct", 1, device == "cpu"), record.message


def test_each_configuration_is_compiled_and_one_that_fails_is_passed_over(judge_tile):
    head = "@triton.autotune([triton.Config(dict(BLOCK=each)) for each in (16, 32)], key=['n'])"
    record = judge_tile("x", "tl.static_assert(BLOCK > 16)", head, "tile[lambda meta: [meta['BLOCK'] // 32]](x, y, 30)")
    assert record.status == "correct", record.message


@pytest.mark.parametrize(("precision", "reason"), [("'ieee'", "ok"), ("None", "mismatch")])
def test_a_product_is_in_tf32_unless_it_says_otherwise(judge_tile, precision, reason):
    record = judge_tile("x @ x", f"value = tl.dot(value, value, input_precision={precision})")
    assert record.reason == reason, record.message


def test_a_tensor_descriptor(judge_tile):
    body = "value = tl.make_tensor_descriptor(x, [1, n * n], [1024, 1], [1, 1024]).load([0, 0])"
    body += "\nat, inside = tl.arange(0, 1024)[None, :], tl.arange(0, 1024)[None, :] < n * n"
    head = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))"
    record = judge_tile("x", body, head)
    assert record.status == "correct", record.message


def test_a_build_ahead_compiles_what_the_first_call_would(write, tmp_path, device):
    solution = write("s.py", SOLUTION.format(head="", body="", launch=LAUNCH))
    environment = {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    job = Job("p", write("p.py", PROBLEM.format("x")), (solution,), environment=environment)
    capability = torch.cuda.get_device_capability() if device == "cuda" else (9, 0)
    list(messages("builder", BuildRequest(job, Options(device="cpu"), capability), End))
    built = list(tmp_path.rglob("*.cubin"))
    (verdict,) = judged(job, Options(device=device, timing=False, stress=False))
    assert verdict.record.status == "correct" and len(built) == 1 and list(tmp_path.rglob("*.cubin")) == built


def test_python_that_only_the_interpreter_would_take_does_not_compile(judge_tile):
    record = judge_tile("x", "for step in range(n):\n    break")
    assert record.reason == "compile_error" and "break" in record.message


def test_a_missing_argument_is_the_solutions_error(judge_tile):
    record = judge_tile("x", "", launch="tile[(1,)](x, y, BLOCK=32)")
    assert record.reason == "exception" and "'n'" in record.message


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("body", "launch", "reason", "words"),
    [
        ("value = tl.load(x + at)", LAUNCH, "illegal_access", "byte 3600 of a tensor, which has 3600"),
        ("value = value.to(tl.bfloat16) * 1", LAUNCH, "needs_gpu", "bf16"),
        ("value = libdevice.j0(value)", LAUNCH, "needs_gpu", "j0"),
        ("", f"y = x.clone() if len(x) < 99 else {LAUNCH}", "needs_gpu", "never built"),
    ],
    ids=["unmasked", "bfloat16", "bessel", "idle"],
)
def test_what_the_interpreter_finds_and_what_it_cannot_say(judge_tile, body, launch, reason, words):
    record = judge_tile("x", body, launch=launch)
    assert record.reason == reason and words in record.message, record.message
