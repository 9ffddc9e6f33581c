"""cuBLAS's products and CUB's primitives give the same answers under emulation as on a GPU."""

import ctypes
from pathlib import Path

import pytest
import torch

from harness.build import load_inline

BARE = {"no_implicit_headers": True, "is_python_module": False}
TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, FAST_TF32, INVALID_VALUE, NOT_SUPPORTED = 68, 70, 77, 7, 15
BLAS = """
#include <cublas_v2.h>

static cublasHandle_t handle() {
  static cublasHandle_t made;
  if (!made) cublasCreate(&made);
  return made;
}
extern "C" int batched(void* a, void* b, void* c, void* alpha, void* beta, int op_a, int op_b, int m, int n, int k,
                       int lda, int ldb, int type, int c_type, int compute) {
  return cublasGemmStridedBatchedEx(handle(), cublasOperation_t(op_a), cublasOperation_t(op_b), m, n, k, alpha, a,
      cudaDataType(type), lda, m * k, b, cudaDataType(type), ldb, 0, beta, c, cudaDataType(c_type), m, m * n, 2,
      cublasComputeType_t(compute), CUBLAS_GEMM_DEFAULT);
}
extern "C" int listed(float** a, float** b, float** c, float* alpha, float* beta, int n) {
  return cublasSgemmBatched(handle(), CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, alpha, a, n, b, n, beta, c, n, 2);
}
extern "C" int vector(float* a, float* x, float* y, float* alpha, float* beta, int m, int n) {
  return cublasSgemv(handle(), CUBLAS_OP_T, m, n, alpha, a, m, x, -1, beta, y, 2);
}
extern "C" void square(float* x, float* y, int n, int lda) {
  const float one = 1, zero = 0;
  cublasSgemm(handle(), CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, x, lda, x, n, &zero, y, n);
}
"""
ENTRY = f"""
import ctypes
from torch.utils.cpp_extension import load_inline
library = ctypes.CDLL(load_inline("blas", "", {BLAS!r}, extra_ldflags=["-lcublas"], **{BARE}))
"""


@pytest.fixture
def call(device):
    def call(name, source, function, *arguments):
        flags = ["-lcublas"] * (name == "blas")
        library = ctypes.CDLL(load_inline(name, "", source, extra_ldflags=flags, emulate=device == "cpu", **BARE))
        return library[function](*(ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in arguments))

    return call


@pytest.fixture
def product(call, device):
    """Gives cuBLAS's status, its 2 a b + beta c, and the exact one. It reads a row-major matrix as its transpose."""

    def product(op_a=0, op_b=0, dtype=torch.float32, c_type=None, compute=COMPUTE_32F, beta=0.5, short=0):
        m, n, k, generator = 24, 16, 40, torch.Generator().manual_seed(0)
        a, b, c = (torch.randn(size, generator=generator).to(device, dtype) for size in ((2, m, k), (k, n), (2, m, n)))
        exact = 2 * a.double() @ b.double() + beta * c.double()
        a, b = (a if op_a else a.mT).contiguous(), (b if op_b else b.mT).contiguous()
        c = (c.mT if beta else c.mT * torch.nan).to(c_type or dtype).contiguous()
        factors = torch.tensor([2, beta], dtype=torch.float64 if compute == COMPUTE_64F else torch.float32)
        numbers = op_a, op_b, m, n, k, a.shape[-1] - short, b.shape[-1], TYPES[dtype], TYPES[c.dtype], compute
        return call("blas", BLAS, "batched", a, b, c, *factors, *numbers), c.mT.double(), exact

    return product


@pytest.mark.parametrize(
    ("given", "least", "most"),
    [
        ({}, 0, 2e-5),
        ({"op_a": 1, "beta": 0}, 0, 2e-5),
        ({"op_b": 1, "dtype": torch.float64, "compute": COMPUTE_64F}, 0, 1e-13),
        ({"op_a": 1, "op_b": 1, "dtype": torch.bfloat16, "c_type": torch.float32}, 0, 2e-5),
        ({"dtype": torch.float16}, 1e-3, 2e-2),
        ({"compute": FAST_TF32}, 1e-3, 2e-2),
    ],
    ids=["plain", "unset_result", "double", "widening", "half", "tf32"],
)
def test_a_product_has_the_error_of_its_types(product, given, least, most):
    status, found, exact = product(**given)
    assert status == 0 and least <= (found - exact).abs().max() < most


def test_arguments_that_cublas_refuses(product):
    assert product(short=1)[0] == INVALID_VALUE
    assert product(c_type=torch.float16)[0] == NOT_SUPPORTED


def test_lists_of_matrices_and_vectors_with_steps(call, device):
    a, b, c = torch.randn(3, 2, 5, 5, device=device)
    lists = [torch.tensor([each.data_ptr() for each in batch], device=device) for batch in (b, a, c)]
    assert call("blas", BLAS, "listed", *lists, *torch.tensor([1.0, 0]), 5) == 0
    torch.testing.assert_close(c, a @ b)
    a, x, y = torch.randn(3, 5, device=device), torch.randn(5, device=device), torch.ones(3, 2, device=device)
    assert call("blas", BLAS, "vector", a, x, y, *torch.ones(2), 5, 3) == 0
    torch.testing.assert_close(y, torch.stack([a @ x.flip(0) + 1, torch.ones(3, device=device)], 1))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("lda", "options", "reason", "words"),
    [
        (16, {}, "ok", "emulation"),
        (16, {"require_custom": True}, "not_custom", "0%"),
        (15, {}, "not_finite", "cuBLAS was given an lda"),
        (32, {}, "illegal_access", "a kernel accessed"),
    ],
)
def test_a_solution_that_calls_cublas_gets_a_verdict(judge_forward, lda, options, reason, words):
    problem = "Model.forward = lambda self, x: x @ x\nget_inputs = lambda: [torch.randn(16, 16)]"
    body = f"""
    y = torch.empty_like(x)
    library.square(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), 16, {lda})
    return y
    """
    record = judge_forward(body, ENTRY, problem=problem, stress=False, **options)
    assert record.reason == reason and words in record.message, record.message


def test_the_primitives_of_cub(call, device):
    x = torch.randint(-9, 10, (320,), generator=torch.Generator().manual_seed(0)).float()
    y = torch.full((15, 80), 0.5, device=device)
    call("cub", Path(__file__).with_name("cub_kernels.cu").read_text(), "run", x.to(device), y)
    y, first, eights = y.cpu(), x[:80], x[:80].view(-1, 8)
    assert y[:3, 0].tolist() == [first.sum(), first[:35].max(), first.argmax()]
    assert y[3, ::16].equal(first.view(-1, 16)[:, :11].sum(1))
    assert y[4].equal((eights.cumsum(1) - eights).flatten()) and y[5].equal(eights.sum(1).repeat_interleave(8))
    assert y[6].equal(first.cummax(0).values)
    assert y[7].equal(3 + first.cumsum(0) - first) and y[8].eq(first.sum()).all()
    assert y[9].tolist() == x[80:150].tolist() + [-1] * 10 and y[10, 0] == x[:150].sum() - 10
    assert y[11:].flatten().tolist() == (5 + x.cumsum(0))[:313].tolist() + [0.5] * 7
    if device == "cpu":  # Code that reads a reduction in every thread must not pass.
        assert not y[0].eq(first.sum()).all()
