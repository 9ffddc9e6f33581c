// Sums again, by the convolution's definition, what tensor cores may have spoilt.
//
// Packed weights hold zeros where a source does not reach a target, and a product of split operands subtracts a value
// from itself. Either makes NaN of a source that is not finite. Such a source leaves every column of its row not
// finite, so one test for each row finds it, and finite input costs no more than that.
#pragma once

#include "epilogue/tile.cuh"
#include "kernels/primitives/pass.cuh"
#include "kernels/primitives/window.cuh"

using plan::Defined;  // The sum, from `_definition` of runtime/plan.py.

namespace {

struct Definition {
  static constexpr int kBatch = 8;  // Channels whose loads are under way together.
  const T *source, *weight;
  Tensor in;

  // The source that target `at` reads through a tap, or -1.
  template <class Axis>
  static __device__ __forceinline__ int reach(int at, int tap) {
    if constexpr (!kScatters) return at * Axis::kStride - Axis::kBefore + tap * Axis::kDilation;
    const int spread = at + Axis::kBefore - tap * Axis::kDilation;
    return spread % Axis::kStride ? -1 : spread / Axis::kStride;
  }

  // A folded weight whose last bit is set stands for taps of both signs, among which an infinity becomes NaN.
  static __device__ __forceinline__ float product(float value, float weight) {
    return value * (Defined::kFolded && isinf(value) && __float_as_uint(weight) & 1 ? 0 : weight);
  }

  // It stops at the first NaN, so an input that is full of them takes little time. `entered(value, channel)` is
  // what the prologue makes of a value of the source.
  template <class Entered>
  __device__ __forceinline__ float sum(float total, const Cell::Place& at, int channel, Entered entered) const {
    using Own = Defined;
    const int group = channel / Own::kTargets,
              first = group / Own::kMerge * Own::kPitch + group % Own::kMerge * Own::kSources;
    const T* filters = weight + (kScatters ? int64_t(group) * Own::kSources * Own::weight_stride(0) +
                                                 channel % Own::kTargets * Own::weight_stride(1)
                                           : int64_t(channel) * Own::weight_stride(0));
#pragma unroll 1
    for (int tap = 0; tap < Own::D::kSize * Own::H::kSize * Own::W::kSize; ++tap) {
      const int kd = tap / (Own::H::kSize * Own::W::kSize), kh = tap / Own::W::kSize % Own::H::kSize,
                kw = tap % Own::W::kSize;
      const int d = reach<Own::D>(at.d, kd), h = reach<Own::H>(at.h, kh), w = reach<Own::W>(at.w, kw);
      if (!within(d, in.size.d) || !within(h, in.size.h) || !within(w, in.size.w)) continue;
      const T* values = source + offset_of({at.n, first, d, h, w}, in.stride);
      const T* taps = filters + kd * Own::weight_stride(2) + kh * Own::weight_stride(3) + kw * Own::weight_stride(4);
#pragma unroll 1
      for (int batch = 0; batch < Own::kSources; batch += kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          if (const int c = batch + i; c < Own::kSources)
            total += product(entered(widen(values[c * in.stride.c]), group * Own::kSources + c),
                             widen(taps[c * Own::weight_stride(kScatters ? 0 : 1)]));
        if (isnan(total)) return total;
      }
    }
    return total;
  }

  static __device__ __forceinline__ bool is_suspect(float sum) {
    return Defined::kFolded ? !isfinite(sum) : isnan(sum);
  }
};

// Returns NaN if one of a thread's sums may be spoilt, or else `found`. tile.cuh describes `at`.
template <class Shape, class Values>
__device__ __forceinline__ float probe(Values at, float found = 0) {
#pragma unroll
  for (int k = 0; k < Shape::kCells * (Shape::kFragments ? 1 : Shape::kChannels); ++k)
    found = fmaf(at(k % Shape::kCells, k / Shape::kCells), 0, found);
  return found;
}

}  // namespace
