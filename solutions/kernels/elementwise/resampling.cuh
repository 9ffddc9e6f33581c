// Makes the values that the walk shows its chain, by nearest or linear interpolation of the source.
//
// With kScatters it makes the gradient of that instead. Each cell then sums the cells that were interpolated from it,
// in a fixed order. Adjacent cells share most of their loads, so those hit L1 and the stores bound the kernel.
//
// With kPhases, the source holds the phases of a convolution of an upsampled input, one after another along the
// channels. A cell is the sum of one cell of each.
#pragma once

using plan::factor, plan::shift;  // The factor of each axis, and what each phase adds to a cell along each.
using plan::kAxes;                // The last of d, h and w, which are resampled.
using plan::kCentred;             // Whether it is measured from its centre, or else from its corner.
using plan::kLinear;              // Whether a cell has two neighbours along each of those, or one.
using plan::kPhases;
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

  // Returns the first cell whose `high` or else `low` neighbour is `i` or later. The estimate is only a start.
  template <bool kHigh>
  __device__ __forceinline__ int first_from(int i) const {
    const auto reaches = [&](int o) KG_INLINE { return (kHigh ? neighbours(o).high : neighbours(o).low) >= i; };
    int o = min(int(fmaxf((i - (kLinear && kHigh)) * inverse, 0)), outputs);
    while (o > 0 && reaches(o - 1)) --o;
    while (o < outputs && !reaches(o)) ++o;
    return o;
  }

  // The share of cell `i` in cell `o`, which was made from it.
  __device__ __forceinline__ float weight(int o, int i) const {
    const auto [low, high, share] = neighbours(o);
    return !kLinear ? 1 : (low == i ? 1 - share : 0) + (high == i ? share : 0);
  }
};

// Two cells along one axis. A second one that is not `real` is loaded and left out.
struct Pair {
  int cells[2];
  float weights[2];
  bool real;
};

template <int kChannels>
struct Resampler {
  using Values = float[kChannels];
  const T* source;
  int64_t stride_n, stride_c, stride_phase, strides[3];
  Axis axes[3];
  Divisor height, width;  // The target's.

  static Resampler of(const Call* call, const Operands* o) {
    const Extent stride = call->source.stride, &in = (kScatters ? call->target : call->source).size;
    const Extent &out = (kScatters ? call->source : call->target).size, &own = call->target.size;
    return {o->source,
            stride.n,
            stride.c,
            own.c * stride.c,
            {stride.d, stride.h, stride.w},
            {Axis::of(in.d, out.d), Axis::of(in.h, out.h), Axis::of(in.w, out.w)},
            Divisor(own.h),
            Divisor(own.w)};
  }

  // Adds `weight` times what the pairs from kAxis on make of the source at `from`. With kFirst, `sums` start from that.
  template <int kAxis, bool kFirst>
  __device__ __forceinline__ void add(Values& sums, const T* from, const Pair (&pairs)[3], float weight = 1,
                                      bool real = true) const {
    if constexpr (kAxis == 3) {
      Packed<T, kSourceVectors ? kChannels : 1> vector;
      if constexpr (kSourceVectors) vector = load_unchanging<T, kChannels>(from);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        const float value = kSourceVectors ? element_of<T>(vector.word, j) : widen(from[j * stride_c]);
        if (real) sums[j] = !kFirst ? fmaf(weight, value, sums[j]) : kLinear ? weight * value : value;
      }
    } else {
      const Pair& own = pairs[kAxis];
      add<kAxis + 1, kFirst>(sums, from + own.cells[0] * strides[kAxis], pairs, weight * own.weights[0], real);
      if constexpr (kLinear || kScatters)
        add<kAxis + 1, false>(sums, from + own.cells[1] * strides[kAxis], pairs, weight * own.weights[1],
                              real && own.real);
    }
  }

  // Adds the cells that were made from `cell`, two along each axis at a time, so that their loads are under way
  // together.
  template <int kAxis>
  __device__ __forceinline__ void add_readers(Values& sums, const T* from, const int (&cell)[3],
                                              Pair (&pairs)[3]) const {
    if constexpr (kAxis == 3) {
      add<3 - kAxes, false>(sums, from, pairs);
    } else {
      const Axis& axis = axes[kAxis];
      const int i = cell[kAxis], end = axis.first_from<false>(i + 1);
#pragma unroll 1
      for (int o = axis.first_from<true>(i); o < end; o += 2) {
        const int next = min(o + 1, end - 1);
        pairs[kAxis] = {{o, next}, {axis.weight(o, i), axis.weight(next, i)}, next > o};
        add_readers<kAxis + 1>(sums, from, cell, pairs);
      }
    }
  }

  // Makes the values of channels from `c` on, `step` cells after `position` in its row.
  __device__ __forceinline__ void make(Values& values, int n, int c, int position, int step) const {
    const int w = kAxes > 1 ? width.peel(position) : position, h = kAxes > 2 ? height.peel(position) : position;
    const int cell[] = {position, h, w + step};
    const T* const from = source + n * stride_n + c * stride_c;
    Pair pairs[3];
    if constexpr (kScatters) {
#pragma unroll
      for (float& value : values) value = 0;
      add_readers<3 - kAxes>(values, from, cell, pairs);
    } else if constexpr (kPhases > 0) {
#pragma unroll
      for (int phase = 0; phase < kPhases; ++phase) {
        const T* own = from + phase * stride_phase;
#pragma unroll
        for (int axis = 3 - kAxes; axis < 3; ++axis)
          own += unsigned(cell[axis] + shift(3 * phase + axis)) / factor(axis) * strides[axis];
        phase ? add<3, false>(values, own, pairs) : add<3, true>(values, own, pairs);
      }
    } else {
#pragma unroll
      for (int axis = 3 - kAxes; axis < 3; ++axis) {
        const auto [low, high, share] = axes[axis].neighbours(cell[axis]);
        pairs[axis] = {{low, high}, {1 - share, share}, true};
      }
      add<3 - kAxes, true>(values, from, pairs);
    }
  }
};

}  // namespace
