// The one way in and out for the sums of a forward kernel. They start from `Visitor::start`, and pass through
// `Visitor::visit` before they are rounded and stored: a thread's whole tile at once, or with `finish` one at a time.
//
// A fused build starts with the code of source.py, which defines KG_FUSED and the chains. In any other build, the
// compiler drops all the arithmetic that describes a tile. With KG_MENDS, sums that are NaN are first summed again.
#pragma once

#include <numeric>

#include "epilogue/tile.cuh"
#include "kernels/primitives/pass.cuh"
#ifdef KG_MENDS
#include "epilogue/definition.cuh"
#endif

namespace {

#ifndef KG_FUSED
struct Fused {
  static constexpr bool kExists = false, kStores = true, kPrologue = false, kPrefetches = false;
};
#endif

// Whether the visitor has anything to do with finished sums.
#ifdef KG_MENDS
constexpr bool kVisits = true;
#else
constexpr bool kVisits = Fused::kExists;
#endif

// Undoes the planner's View. `at` and `size` are along the axes that the kernel sees.
template <class Size>
__device__ __forceinline__ Site site_of(const Extent& at, const Size& size) {
  const int64_t n = View::kBatchAsDepth ? at.d : at.n;
  const int64_t row = View::kBatchAsDepth ? at.h : View::kRowsAsDepth ? at.h * size.d + at.d : at.d * size.h + at.h;
  return {n / View::kFoldedChannels, at.c + n % View::kFoldedChannels, row * size.w + at.w};
}

// A cell that is not `real`, or that lies in a tile's overhang, stands for one that is, and leaves no trace.
template <class Size>
__device__ __forceinline__ Cell cell_of(const Extent& at, const Size& size, bool real = true) {
  const Site site = site_of(at, size);
  real = real && within(at.d, size.d) && within(at.h, size.h) && within(at.w, size.w);
  return {View::kBatchAsDepth ? min(int(site.n), int(size.d) - 1) : int(site.n),
          real ? int(site.position) : 0,
          real,
          {int(at.n), int(at.d), int(at.h), int(at.w)}};
}

struct Visitor {
  const T* bias;
#ifdef KG_FUSED
  Further<Fused::kTensors> further;
#endif
#ifdef KG_MENDS
  Definition definition;
#endif

  // What the chains need follows the operands in the caller's memory.
  static Visitor of(const Call* call, const Operands* o) {
    Visitor visitor{o->bias};
#ifdef KG_FUSED
    visitor.further = *reinterpret_cast<const Further<Fused::kTensors>*>(o + 1);
#endif
#ifdef KG_MENDS
    visitor.definition = {o->source, o->weight, call->source};
#endif
    return visitor;
  }

  template <class Index>
  __device__ __forceinline__ Sum<T> start(Index channel) const {
    return bias ? widen(bias[channel]) : Sum<T>(0);
  }

  // The same for a channel within a group of kChannels. One that is not `real` lies in a tile's overhang.
  template <int kChannels, class Index>
  __device__ __forceinline__ Sum<T> start(int group, Index channel, bool real = true) const {
    return bias && real ? widen(bias[group * kChannels + channel]) : Sum<T>(0);
  }

#ifdef KG_MENDS
  // Returns the sum as it is, or else by its definition.
  __device__ __forceinline__ float mended(float sum, const Cell& cell, Channel channel) const {
    const bool again = cell.real && channel.real && Definition::is_suspect(sum);
    const auto entered = [&](float value, int source) KG_INLINE {
      if constexpr (!Fused::kPrologue) return value;
      float values[]{value};
      enter<1, true>(values, {cell.n, 0, true}, source, 0, true);
      return widen(narrow<T>(values[0]));
    };
    return again ? definition.sum(start(channel.index), cell.at, channel.index, entered) : sum;
  }

  // The sums wait in local memory meanwhile, so that this takes no registers from the kernel's own work. Stores of
  // vectors would make that work keep its sums in their order, so an index that is always zero hides the alignment.
  template <class Shape, class Cells, class Channels, class Values>
  __device__ __forceinline__ void mend(Cells cell, Channels channel, Values at) const {
    constexpr int kCells = Shape::kCells, kCount = kCells * Shape::kChannels;
    if (__builtin_expect(!isnan(probe<Shape>(at)), 1)) return;
    float room[kCount], *const sums = room + threadIdx.y;
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] = at(k % kCells, k / kCells);
#pragma unroll 1
    for (int k = 0; k < kCount; ++k) sums[k] = mended(sums[k], cell(k % kCells), channel(k / kCells));
#pragma unroll
    for (int k = 0; k < kCount; ++k) at(k % kCells, k / kCells) = sums[k];
  }
#endif

  // Runs what the chains do at that moment. See tile.cuh for the rest.
  template <class Shape, Moment kMoment = Moment::kSummed, class Cells, class Channels, class Values,
            class Totals = Part>
  __device__ __forceinline__ void visit(Cells cell, Channels channel, Values at, Totals part = {}) const {
#ifdef KG_MENDS
    if constexpr (std::is_same_v<Totals, Part> && (kMoment == Moment::kSummed || kMoment == Moment::kLeaving))
      mend<Shape>(cell, channel, at);
#endif
#ifdef KG_FUSED
    Fused::template run<kMoment>(SumTile<Shape, Channels, Values, Totals>(cell, channel, at, part), further.tensors);
#endif
  }

  // Runs the prologue on a cell's values from channel `first` on, within a group of kChannels. With kWhole, all of them
  // lie in that group.
  template <int kChannels, bool kWhole, int kCount, class Held = Part>
  __device__ __forceinline__ void enter(Sum<T> (&values)[kCount], Cell cell, int group, int first, bool exists,
                                        Held stash = {}) const {
    constexpr int kVector = std::gcd(kChannels, kCount);
    const auto channel = [&](int j) {
      return Channel::of(group * kChannels + first + j, exists && (kWhole || first + j - j % kVector < kChannels));
    };
    visit<TileShape<1, kCount, false, 1, kVector>, Moment::kEntering>(
        [&](int) { return cell; }, channel, [&](int, int j) -> Sum<T>& { return values[j]; }, stash);
  }

  // A value that is not `real`, or whose position lies in a tile's overhang, is passed over.
  template <class Size>
  __device__ __forceinline__ Sum<T> finish(Sum<T> sum, const Extent& at, const Size& size, bool real = true) const {
    if constexpr (kVisits) {
      const Cell cell = cell_of(at, size, real);
      const Channel channel{int(site_of(at, size).c), true};
      if (cell.real)
        visit<TileShape<1, 1>>([&](int) { return cell; }, [&](int) { return channel; },
                               [&](int, int) -> Sum<T>& { return sum; });
    }
    return sum;
  }

  // Finishes a vector that starts at `at`, and lies along the channels or else along w.
  template <bool kAlongChannels, int kCount, class Size>
  __device__ __forceinline__ void finish_vector(Sum<T> (&sums)[kCount], const Extent& at, const Size& size) const {
#pragma unroll
    for (int i = 0; i < (kVisits ? kCount : 0); ++i)
      sums[i] = finish(sums[i], {at.n, at.c + i * kAlongChannels, at.d, at.h, at.w + i * !kAlongChannels}, size);
  }
};

}  // namespace
