// Makes the values that the walk shows its chain, by nearest or linear interpolation of the source.
//
// With kScatters it makes the gradient of that instead. Each cell then sums the cells that were interpolated from it,
// in a fixed order. Adjacent cells share most of their loads, so those hit L1 and the stores bound the kernel.
#pragma once

using plan::kAxes;           // The last of d, h and w, which are resampled.
using plan::kCentred;        // Whether it is measured from its centre, or else from its corner.
using plan::kLinear;         // Whether a cell has two neighbours along each of those, or one.
using plan::kSourceVectors;  // Whether the thread's channels are one aligned vector of the source.

namespace {

// The cells of the interpolated tensor are numbered by `o`, and those that it is made from by `i`.
struct Axis {
  int inputs, outputs;
  float scale, inverse;

  struct Neighbours {
    int low, high;
    float share;  // That of `high`.
  };

  // These are PyTorch's formulas, with its roundings.
  static Axis of(int inputs, int outputs) {
    const bool corners = kLinear && !kCentred;
    const float scale = !corners ? float(inputs) / outputs : outputs > 1 ? float(inputs - 1) / (outputs - 1) : 0;
    return {inputs, outputs, scale, scale > 0 ? 1 / scale : 0};
  }

  __device__ __forceinline__ Neighbours neighbours(int o) const {
    const float place = o + 0.5f * kCentred;
    const float at = kLinear && kCentred ? fmaxf(fmaf(scale, place, -0.5f), 0) : __fmul_rn(scale, place);
    const int low = min(int(at), inputs - 1);
    return {low, kLinear ? min(low + 1, inputs - 1) : low, kLinear ? at - low : 0};
  }

  // Calls `add(o, weight)` for each cell that was made from cell `i`. The estimate of the first is only a start.
  template <class Add>
  __device__ __forceinline__ void each_reader(int i, Add add) const {
    int o = min(int(fmaxf((i - kLinear) * inverse, 0)), outputs - 1);
    while (o > 0 && neighbours(o - 1).high >= i) --o;
#pragma unroll 1
    for (; o < outputs; ++o) {
      const auto [low, high, share] = neighbours(o);
      if (low > i) break;
      if (high >= i) add(o, (low == i ? 1 - share : 0) + (high == i ? share : 0));
    }
  }
};

template <int kChannels>
struct Resampler {
  using Values = float[kChannels];
  const T* source;
  int64_t stride_n, stride_c, strides[3];
  Axis axes[3];
  Divisor height, width;  // The target's.

  static Resampler of(const Call* call, const Operands* o) {
    const Extent stride = call->source.stride, &in = (kScatters ? call->target : call->source).size;
    const Extent &out = (kScatters ? call->source : call->target).size, &own = call->target.size;
    return {o->source,
            stride.n,
            stride.c,
            {stride.d, stride.h, stride.w},
            {Axis::of(in.d, out.d), Axis::of(in.h, out.h), Axis::of(in.w, out.w)},
            Divisor(own.h),
            Divisor(own.w)};
  }

  // Adds `weight` times what the axes from kAxis on make of the source at `from`. With kFirst, `sums` start from that.
  template <int kAxis, bool kFirst>
  __device__ __forceinline__ void add(Values& sums, const T* from, const int (&cell)[3], float weight) const {
    if constexpr (kAxis == 3) {
      Packed<T, kSourceVectors ? kChannels : 1> vector;
      if constexpr (kSourceVectors) vector = load_unchanging<T, kChannels>(from);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        const float value = kSourceVectors ? element_of<T>(vector.word, j) : widen(from[j * stride_c]);
        sums[j] = !kFirst ? fmaf(weight, value, sums[j]) : kLinear ? weight * value : value;
      }
    } else if constexpr (kScatters) {
      axes[kAxis].each_reader(cell[kAxis], [&](int o, float own) KG_INLINE {
        add<kAxis + 1, false>(sums, from + o * strides[kAxis], cell, weight * own);
      });
    } else {
      const auto [low, high, share] = axes[kAxis].neighbours(cell[kAxis]);
      add<kAxis + 1, kFirst>(sums, from + low * strides[kAxis], cell, weight * (1 - share));
      if constexpr (kLinear) add<kAxis + 1, false>(sums, from + high * strides[kAxis], cell, weight * share);
    }
  }

  // Makes the values of channels from `c` on, `step` cells after `position` in its row.
  __device__ __forceinline__ void make(Values& values, int n, int c, int position, int step) const {
    const int w = kAxes > 1 ? width.peel(position) : position, h = kAxes > 2 ? height.peel(position) : position;
#pragma unroll
    for (float& value : values) value = 0;
    add<3 - kAxes, !kScatters>(values, source + n * stride_n + c * stride_c, {position, h, w + step}, 1);
  }
};

}  // namespace
