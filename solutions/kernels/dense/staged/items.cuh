// The items of gemm.cu, and the place in an item's tile of each row of the product.
#pragma once

#include "kernels/dense/staged/tile.cuh"
#ifdef KG_MAPS
#include "kernels/primitives/tensor_map.cuh"
#endif

namespace {

using Points = Tile<Rows>;

constexpr int kRunH = kRunsDown ? kRun : 1, kRunW = kRunsDown ? 1 : kRun;
constexpr int kRunsH = H::kCells / kRunH, kRunsW = W::kCells / kRunW, kRuns = D::kCells * kRunsH * kRunsW;
constexpr int kSlabs = ceil_div(Rows::kChannels, Rows::kChunks* kChunk),
              kColumnBlocks = ceil_div(kTargetChannels, kColumns);

struct Params {
  Source source;
  const uint4* weight;
  Visitor visitor;
  T* target;
  Image out;
  int64_t out_stride_c;
  int items;
  Divisor groups, tiles_d, tiles_h, tiles_w;
#ifdef KG_MAPS
  TensorMap source_map, filter_map;
#endif
};

// Under a pool across the block, a tile holds Pool::kOutputs whole windows, so tiles overlap where windows do.
template <class Axis, class Pool>
__device__ int first_pooled_cell(unsigned tile) {
  if constexpr (Pool::kSize * Pool::kStride == 1) return first_cell<Axis>(tile);
  return int(tile) * Pool::kOutputs * Pool::kStride - Pool::kBefore;
}

struct Item {
  int n, group, column_block;
  Place cell;

  __device__ Item(const Params& p, int index)
      : n(unsigned(index) / kColumnBlocks), column_block(unsigned(index) % kColumnBlocks) {
    group = p.groups.peel(n);
    cell.w = first_pooled_cell<W, PoolW>(p.tiles_w.peel(n));
    cell.h = first_pooled_cell<H, PoolH>(p.tiles_h.peel(n));
    cell.d = first_pooled_cell<D, PoolD>(p.tiles_d.peel(n));
  }

  // That of the block which lies so much further on in this one's cluster.
  static __device__ int first_slab(int further) { return (blockIdx.x % kSplits + further) * kSlabs / kSplits; }

  // A bit for each group of taps along one axis that reaches inside.
  template <class Axis>
  static __device__ __forceinline__ uint32_t reaching(int cell, int span, int extent) {
    uint32_t bits = Axis::kGroups == 1;
#pragma unroll
    for (int group = 0; group < (Axis::kGroups > 1 ? Axis::kGroups : 0); ++group)
      bits |= uint32_t(within(first_point<Axis>(cell, group) + span, extent + span)) << group;
    return bits;
  }

  // Calls `visit(tap group, slab)` for the block's stages. Taps come last, so they meet each other's slab in L2.
  template <class Visit>
  __device__ __forceinline__ void each_stage(const Image& image, Visit visit) const {
    const uint32_t d = reaching<D>(cell.d, (Rows::kPlanes - 1) * Rows::kStepD, image.d),
                   h = reaching<H>(cell.h, (Rows::kRows - 1) * Rows::kStepH, image.h),
                   w = reaching<W>(cell.w, (Rows::kPoints - 1) * Rows::kStepW, image.w);
    uint32_t groups = 0;
#pragma unroll
    for (int taps = 0; taps < kTapGroups; ++taps) {
      const Place own = Place::of_tap_group(taps);
      groups |= (d >> own.d & h >> own.h & w >> own.w & 1) << taps;
    }
#pragma unroll 1
    for (int slab = first_slab(0); slab < first_slab(1); ++slab)
#pragma unroll 1
      for (uint32_t left = groups; left; left &= left - 1) visit(__ffs(left) - 1, slab);
  }
};

// A thread has two runs, which are eight rows of the product apart. Under a pool of two rows, one lies below the other.
__device__ constexpr bool is_in_tile(int run) { return kPoolH == 1 ? run < kRuns : run / 16 * 8 + run % 8 < kRuns / 2; }

__device__ int nearest_run(int run) { return kPoolH == 1 ? min(run, kRuns - 1) : is_in_tile(run) ? run : 0; }

// In cells of the tile.
__device__ Place place_of(unsigned run) {
  if constexpr (kPoolH > 1) {
    const unsigned pair = run / 16 * 8 + run % 8;
    run = (pair / kRunsW * 2 + run / 8 % 2) * kRunsW + pair % kRunsW;
  }
  return {int(run / (kRunsW * kRunsH)), int(run / kRunsW % kRunsH * kRunH), int(run % kRunsW * kRunW)};
}

}  // namespace
