// Copies a tensor, one element a thread: put your own work here. ELEMENT is defined by the build.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

using T = ELEMENT;

__global__ void copy_elements(const T* x, T* y, int64_t count) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i];
}

// Declare each int from Python as int64_t, and each float as double.
extern "C" int launch(const T* x, T* y, int64_t count, cudaStream_t stream) {
  if (count) copy_elements<<<(count + 255) / 256, 256, 0, stream>>>(x, y, count);
  return cudaGetLastError();
}
