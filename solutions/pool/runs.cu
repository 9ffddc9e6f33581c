// Average pooling, or with kTransposed its input gradient, where each window is one run of memory, as in global
// pooling: the large tensor is [run][kLength][inner] and the pooled one [run][inner].
//
// kSlices threads share a run. A vector lies along the run if inner is 1, and otherwise along inner, where kLanes
// threads take adjacent ones. It is bound by memory.
#include "primitives/patch.cuh"

namespace {

constexpr int kThreads = 256, kBlockRuns = kThreads / (kLanes * kSlices);
constexpr int kChannels = kAlongRun ? 1 : kVector, kSteps = kAlongRun ? kLength / kVector : kLength;

struct Runs {
  int64_t count, inner, divisor;
};

__global__ void __launch_bounds__(kThreads)
    pool_runs(const T* __restrict__ source, T* __restrict__ target, Runs runs, Divisor channel_blocks) {
  __shared__ Sum<T> shares[kChannels][kThreads];
  int block = blockIdx.x;
  const int channel = (channel_blocks.peel(block) * kLanes + threadIdx.x % kLanes) * kChannels;
  const int slice = threadIdx.x / kLanes % kSlices;
  const int64_t run = int64_t(block) * kBlockRuns + threadIdx.x / (kLanes * kSlices);
  const int64_t pooled = run * runs.inner + channel, first = run * kLength * runs.inner + channel;
  const int64_t pitch = kAlongRun ? kVector : runs.inner;
  const int steps = run < runs.count && channel < runs.inner ? kSteps : 0;

  Sum<T> values[kVector] = {};
  if constexpr (kTransposed && kAlongRun) {
    // Runs seldom start at a line, so the block writes its runs as one stretch.
    const int64_t first_run = int64_t(block) * kBlockRuns;
    const Sum<T> scale = Sum<T>(1) / Sum<T>(runs.divisor);
    const unsigned count = (runs.count - first_run < kBlockRuns ? runs.count - first_run : kBlockRuns) * kSteps;
#pragma unroll 4
    for (unsigned step = threadIdx.x; step < count; step += kThreads) {
#pragma unroll
      for (Sum<T>& value : values) value = widen(source[first_run + step / kSteps]) * scale;
      Packed<T, kVector>::round(values).store(target + (first_run * kSteps + step) * kVector);
    }
  } else if constexpr (kTransposed) {
    if (!steps) return;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = widen(source[pooled + i % kChannels]) / Sum<T>(runs.divisor);
    const auto vector = Packed<T, kVector>::round(values);
#pragma unroll 4
    for (int step = slice; step < kSteps; step += kSlices) vector.store(target + first + step * pitch);
  } else {
    constexpr int kBatch = kSteps < 8 * kSlices ? ceil_div(kSteps, kSlices) : 8;
#pragma unroll 1
    for (int step = slice; step < steps; step += kBatch * kSlices) {
      Packed<T, kVector> loaded[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j)
        if (step + j * kSlices < steps)
          loaded[j] = Packed<T, kVector>::load(source + first + (step + j * kSlices) * pitch);
#pragma unroll
      for (int i = 0; i < kBatch * kVector; ++i)
        values[i % kVector] += element_of<T>(loaded[i / kVector].word, i % kVector);
    }
#pragma unroll
    for (int i = kChannels; i < kVector; ++i) values[0] += values[i];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) shares[c][threadIdx.x] = values[c];
    __syncthreads();
    for (int c = slice; c < (steps ? kChannels : 0); c += kSlices) {
      Sum<T> sum = 0;
      for (int i = 0; i < kSlices; ++i) sum += shares[c][threadIdx.x + (i - slice) * kLanes];
      target[pooled + c] = narrow<T>(sum / Sum<T>(runs.divisor));
    }
  }
}

}  // namespace

KG_LAUNCHER launch(const Call*, const Runs* runs, const T* source, T* target, void*, cudaStream_t stream) {
  const Divisor channel_blocks(ceil_div(runs->inner, kLanes * kChannels));
  const int blocks = channel_blocks.value * ceil_div(runs->count, kBlockRuns);
  start<pool_runs>(blocks, kThreads, 0, stream, source, target, *runs, channel_blocks);
  return launch_error();
}
