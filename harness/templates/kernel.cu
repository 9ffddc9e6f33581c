// One thread for each output. ELEMENT is defined by the build.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#include <type_traits>

using T = ELEMENT;
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

__global__ void filter_rows(const T* x, const T* weight, T* y, int64_t count, int channels, int height, int width) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const int column = i % width, channel = i / width / height % channels;
  Sum sum = 0;
  for (int tap = 0; tap < 3; ++tap) {
    const int source = column + tap - 1;
    if (source >= 0 && source < width) sum += Sum(weight[3 * channel + tap]) * Sum(x[i + tap - 1]);
  }
  y[i] = T(sum);
}

// Declare each int from Python as int64_t, and each float as double.
extern "C" int launch(const T* x, const T* weight, T* y, int64_t count, int64_t channels, int64_t height, int64_t width,
                      cudaStream_t stream) {
  if (count) filter_rows<<<(count + 255) / 256, 256, 0, stream>>>(x, weight, y, count, channels, height, width);
  return cudaGetLastError();
}
