"""Solutions that bring their own CUDA. Without a GPU it is emulated."""

import ctypes

import pytest

from harness.build import ToolchainError, load_inline, toolchain

ROW_SUMS = """
Model.forward = lambda self, x: x.sum(1)
get_inputs = lambda: [torch.rand(5, 300)]
"""
KERNEL = """
template <int kThreads>
__global__ void row_sums(const float* x, float* y, int width) {
  extern __shared__ float warps[];
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += kThreads) sum += x[blockIdx.x * width + i];
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < kThreads / 32) atomicAdd(y + blockIdx.x, warps[threadIdx.x]);
}
"""
BARE = """
import ctypes
from torch.utils.cpp_extension import load_inline
launcher = 'extern "C" void run(float* x, float* y) { row_sums<128><<<5, 128, 16>>>(x, y, 300); }'
path = load_inline("sums", "", "#include <cuda_runtime.h>" + KERNEL + launcher, no_implicit_headers=True,
                   is_python_module=False)

class ModelNew(Model):
    def forward(self, x):
        y = x.new_zeros(5)
        ctypes.CDLL(path).run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()))
        return y
"""
USUAL = '''
from torch.utils.cpp_extension import load_inline
launcher = """
#include <ATen/cuda/CUDAContext.h>
torch::Tensor run(torch::Tensor x) {
  cublasMath_t math;
  cublasGetMathMode(at::cuda::getCurrentCUDABlasHandle(), &math);
  TORCH_CHECK(x.is_cuda() && math == CUBLAS_DEFAULT_MATH);
  auto y = torch::zeros({x.size(0)}, x.options());
  row_sums<128><<<x.size(0), 128, 16>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
  return y;
}"""
sums = load_inline("sums", "torch::Tensor run(torch::Tensor x);", KERNEL + launcher, functions=["run"])

class ModelNew(Model):
    def forward(self, x):
        return sums.run(x.cuda())
'''


def entry(solution, old="", new=""):
    return f"KERNEL = {KERNEL.replace(old, new)!r}\n{solution}"


@pytest.mark.parametrize("device", ["cpu"])
def test_a_usual_solution_runs_on_the_cpu_and_gets_no_time(judge):
    record = judge(entry(USUAL), ROW_SUMS, timing=True)
    assert (record.status, record.emulated, record.time_ms) == ("correct", True, None), record.message
    assert "emulation" in record.message


def test_barriers_shuffles_and_atomics(judge):
    record = judge(entry(BARE), ROW_SUMS, require_custom=True)
    assert record.status == "correct", record.message


def test_an_index_that_is_off_by_one(judge):
    assert judge(entry(BARE, "i < width", "i < width - 1"), ROW_SUMS).reason == "mismatch"


def test_an_illegal_access(judge):
    record = judge(entry(BARE, "y + blockIdx.x", "y + (1L << 45)"), ROW_SUMS)
    assert record.reason == "illegal_access"


@pytest.mark.parametrize("device", ["cpu"])
def test_what_cannot_be_emulated_is_not_called_wrong(judge):
    record = judge(entry(BARE, "float sum = 0;", 'float sum; asm("mov.f32 %0, 0.0;" : "=f"(sum));'), ROW_SUMS)
    assert (record.status, record.reason) == ("not_judged", "needs_gpu")


def test_cuda_that_does_not_compile(judge):
    try:
        toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")
    record = judge(entry(BARE, "sum = 0", "sum = undeclared_name"), ROW_SUMS)
    assert record.status == "build_error" and "undeclared_name" in record.message


@pytest.mark.parametrize(("header", "reason"), [("my_helpers.h", "compile_error"), ("cutlass/absent.h", "needs_gpu")])
@pytest.mark.parametrize("device", ["cpu"])
def test_only_a_librarys_missing_header_may_be_the_machines_lack(judge, header, reason):
    try:
        toolchain.find_toolkit()
    except ToolchainError:
        pytest.skip("needs nvcc")
    record = judge(entry(BARE, "template", f"#include <{header}>\ntemplate"), ROW_SUMS)
    assert record.reason == reason and header in record.message


def test_a_source_that_calls_c10_alone_is_linked_with_it():
    source = """
    #include <c10/util/StringUtil.h>
    extern "C" int length() { return c10::detail::StripBasename("a/bcd").size(); }
    """
    path = load_inline("base", "", source, no_implicit_headers=True, is_python_module=False, emulate=True)
    assert ctypes.CDLL(path).length() == 3
