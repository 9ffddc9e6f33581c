import pytest

KERNELS = """
__global__ void staged(const float* x, float* y) {
  __shared__ float tile[256];
  tile[255 - threadIdx.x] = x[blockIdx.x * 256 + 255 - threadIdx.x];
  __syncthreads();
  y[blockIdx.x * 256 + threadIdx.x] = tile[threadIdx.x];
}
template <int N>
__global__ void spilling(float* y, int pick) {
  volatile float multiples[N];
  for (int i = 0; i < N; ++i) multiples[i] = i * y[blockIdx.x * 256 + threadIdx.x];
  y[blockIdx.x * 256 + threadIdx.x] = multiples[pick];
}
extern "C" void run(float* x, float* y) {
  staged<<<4096, 256, 40960>>>(x, y);
  spilling<100><<<4096, 256>>>(y, 2);
}
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return -2 * x

get_inputs, get_init_inputs = lambda: [torch.randn(4096, 256)], list
"""
SOLUTION = f"""
import ctypes, torch
from torch.utils.cpp_extension import load_inline

library = ctypes.CDLL(load_inline("two", "", {KERNELS!r}, no_implicit_headers=True, is_python_module=False))

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        library.run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()))
        return -y
"""


@pytest.fixture
def kernels():
    return KERNELS


@pytest.fixture
def two_kernels():
    """A problem, and a solution that runs one kernel with shared memory, one with a stack, and one of PyTorch's."""
    return PROBLEM, SOLUTION
