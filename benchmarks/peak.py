"""Measures the most that `mma.sync` can do on this GPU, on random bfloat16 values that stay in registers.

python -m benchmarks.peak
"""

import ctypes
from functools import partial

import torch

from benchmarks.stopwatch import milliseconds
from solutions.geometry import machine_of
from solutions.runtime.kernel import launcher_in, library_of

THREADS, SUMS, TURNS = 512, 8, 4000
SOURCE = f"""
#include "kernels/primitives/mma.cuh"

__global__ void products(uint32_t* words) {{
  const uint32_t* own = words + 6 * threadIdx.x;
  const uint32_t rows[] = {{own[0], own[1], own[2], own[3]}}, columns[] = {{own[4], own[5]}};
  float sums[4 * {SUMS}], total = 0;
  for (int i = 0; i < 4 * {SUMS}; ++i) sums[i] = i;
  for (int turn = 0; turn < {TURNS}; ++turn)
    for (int i = 0; i < {SUMS}; ++i) mma<__nv_bfloat16>(sums + 4 * i, rows, columns);
  for (const float sum : sums) total += sum;
  words[6 * {THREADS} + blockIdx.x * {THREADS} + threadIdx.x] = __float_as_uint(total);
}}

extern "C" const char* launch(uint32_t* words, int blocks) {{
  products<<<blocks, {THREADS}>>>(words);
  return nullptr;
}}
"""


def teraflops() -> float:
    blocks = (machine := machine_of(device := torch.device("cuda"))).multiprocessors
    launch = launcher_in(library_of("peak", SOURCE, machine))
    words = torch.randn(2 * THREADS * (6 + blocks), dtype=torch.bfloat16, device=device)
    time_ms = milliseconds(partial(launch, ctypes.c_void_p(words.data_ptr()), blocks))
    return blocks * THREADS // 32 * TURNS * SUMS * 2 * 16 * 8 * 16 / time_ms / 1e9


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}: {teraflops():.0f} TFLOP/s")
