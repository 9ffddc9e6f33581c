// Converts a layer's weights and bias, or their gradients, between float32 and 16 bits in one launch.
#include "primitives/launch.cuh"

struct Counts {
  int64_t first, second;
};

namespace {

constexpr int kThreads = 256, kEach = 4;
using From = std::conditional_t<kWiden, T, float>;
using To = std::conditional_t<kWiden, float, T>;

struct Run {
  const From* from;
  To* to;
  int64_t count;
};

__global__ void __launch_bounds__(kThreads) cast_parameters(const Run first, const Run second, int first_blocks) {
  const bool is_first = blockIdx.x < first_blocks;
  const Run run = is_first ? first : second;
  const int64_t start = int64_t(blockIdx.x - (is_first ? 0 : first_blocks)) * kThreads * kEach + threadIdx.x;
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = widen(run.from[min(start + i * kThreads, run.count - 1)]);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (start + i * kThreads < run.count) run.to[start + i * kThreads] = narrow<To>(values[i]);
}

}  // namespace

KG_LAUNCHER launch(const Call*, const Counts* counts, const From* first, To* first_cast, const From* second,
                   To* second_cast, void*, cudaStream_t stream) {
  const int blocks = ceil_div(counts->first, kThreads * kEach), more = ceil_div(counts->second, kThreads * kEach);
  start<cast_parameters>(blocks + more, kThreads, 0, stream, Run{first, first_cast, counts->first},
                         Run{second, second_cast, counts->second}, blocks);
  return launch_error();
}
