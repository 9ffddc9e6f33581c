// The way out for the sums of gemm.cu: past the visitor, through a pool if there is one, and into the target.
#pragma once

#include "kernels/dense/staged/pools.cuh"

namespace {

// The thread's `i`th cell, of those that are left where each kDown by kRight have become one.
template <int kDown, int kRight, class Size>
__device__ __forceinline__ Cell own_cell(const Item& item, int i, const Size& size, unsigned thread = threadIdx.x) {
  constexpr int kLength = kRun / kRight;
  const int run = thread / 32 * 16 + i / kLength * 8 + thread % 32 / 4;
  const Place own = place_of(run);
  const Extent at{item.n, 0, item.cell.d + (D::kCells > 1 ? own.d * D::kLattice : 0),
                  (item.cell.h + (own.h + kRunsDown * i % kLength) * H::kLattice) / kDown,
                  (item.cell.w + own.w * W::kLattice) / kRight + !kRunsDown * i % kLength * W::kLattice};
  return cell_of(at, size, is_in_tile(run));
}

__device__ __forceinline__ Cell summed_cell(const Params& p, const Item& item, int i) {
#ifdef KG_FUSED
  const auto& whole = p.visitor.further;
  if constexpr (kPools)
    return own_cell<1, 1>(item, i, Extent{0, 0, View::kBatchAsDepth ? p.out.d : whole.d, whole.h, whole.w});
#endif
  return own_cell<1, 1>(item, i, p.out);
}

// Numbers an item's tile within its sample.
__device__ __forceinline__ int tile_of(const Params& p, int index) {
  const unsigned tiles = p.tiles_d.value * p.tiles_h.value * p.tiles_w.value;
  return index / (kColumnBlocks * p.groups.value) % tiles;
}

template <Moment kMoment>
__device__ __forceinline__ void visit(const Params& p, int index, const Item& item, Sums<kRun>& sums) {
  constexpr bool kPooled = kMoment == Moment::kPooled;
  constexpr int kLength = kPooled ? kOutputs : kRun;
  constexpr int kCells = !kPooled ? 2 * kRun : kPoolVectors ? kPoolTurns : kHalves * kOutputs;
  const auto cell = [&](int i) KG_INLINE {
    if constexpr (!kPooled) return summed_cell(p, item, i);
    if constexpr (kPoolsInThread) return own_cell<kPoolH, kPoolW>(item, i, p.out);
    const OwnWindow window(i);
    return cell_of(window.target(item), p.out, window.exists);
  };
  const auto channel = [&](int j) KG_INLINE {
    const int own = item.column_block * kColumns + channel_of<kTargetLast ? kStore : 1>(sums.column(j));
    return Channel::of(item.group * kTargetChannels + own, kTargetChannels % kColumns == 0 || own < kTargetChannels);
  };
  const int tile = tile_of(p, index);
  using Shape =
      TileShape<kCells, kColumns / 4, true, !kTargetLast && kPooled == kPools ? kStore : 1, kTargetLast ? kStore : 1>;
  p.visitor.visit<Shape, kMoment>(
      cell, channel, [&](int i, int j) KG_INLINE -> float& { return sums.at(i % kLength, i / kLength, j); },
      {item.n, int(tile * 4 * kConsumers + threadIdx.x / 32), item.group * kColumnBlocks + item.column_block});
}

// Runs the chains, and the pool between them. The barrier of a pool across the block comes first in `spare`.
__device__ __forceinline__ void run_chains(const Params& p, int index, const Item& item, Sums<kRun>& sums,
                                           uint4* spare) {
  if constexpr (kVisits) visit<Moment::kSummed>(p, index, item, sums);
#ifdef KG_FUSED
  if constexpr (kPoolsInThread) pool_in_thread(sums);
  if constexpr (kPoolVectors > 0)
    pool_in_block(sums, reinterpret_cast<float4*>(spare + 1), *reinterpret_cast<Barrier*>(spare),
                  [&](int i) KG_INLINE { return summed_cell(p, item, i).real; });
  if constexpr (kPools) visit<Moment::kPooled>(p, index, item, sums);
#endif
}

// Stores the thread's channels of one cell, or of a vector of cells along w.
__device__ __forceinline__ void store_cell(const Params& p, int first, Sums<kRun>& sums, int i, int half, T* to) {
#pragma unroll
  for (int j = 0; j < kColumns / 4; j += kTargetLast ? kStore : 1) {
    float values[kStore];
#pragma unroll
    for (int e = 0; e < kStore; ++e) values[e] = sums.at(i + e * !kTargetLast, half, j + e * kTargetLast);
    const int channel = channel_of<kTargetLast ? kStore : 1>(sums.column(j));
    if (kTargetChannels % kColumns == 0 || first + channel < kTargetChannels)
      store_whole(Packed<T, kStore>::round(values), to + channel * (kTargetLast ? 1 : p.out_stride_c));
  }
}

__device__ __forceinline__ void store_windows(const Params& p, const Item& item, Sums<kRun>& sums) {
  const int first = item.column_block * kColumns;
  T* image = p.target + item.n * p.out.stride_n + (item.group * kTargetChannels + first) * p.out_stride_c;
#pragma unroll
  for (int turn = 0; turn < kPoolTurns; ++turn) {
    const OwnWindow window(turn);
    const Extent place = window.target(item);
    const Reach at = p.out.reach(place.d, place.h, place.w);
    if (window.exists && p.out.holds(at, {})) store_cell(p, first, sums, turn % kRun, turn / kRun, image + at.offset);
  }
}

__device__ __forceinline__ void store(const Params& p, const Item& item, Sums<kRun>& sums) {
  const int first = item.column_block * kColumns;
  T* image = p.target + item.n * p.out.stride_n + (item.group * kTargetChannels + first) * p.out_stride_c;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int run = threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
    const Place own = place_of(run);
    const Reach at = p.out.reach(item.cell.d + own.d * D::kLattice, (item.cell.h + own.h * H::kLattice) / kPoolH,
                                 (item.cell.w + own.w * W::kLattice) / kPoolW);
    if (!is_in_tile(run) || at.d >= p.out.d) continue;
    // A vector lies along the channels, or along w.
#pragma unroll
    for (int i = 0; i < kOutputs; i += kTargetLast ? 1 : kStore) {
      const int down = kRunsDown * i * H::kLattice, right = !kRunsDown * i * W::kLattice;
      if (at.h + down >= p.out.h || at.w + right >= p.out.w) continue;
      T* to = image + (at.offset + down * p.out.stride_h + right * (kTargetLast ? p.out.stride_w : 1));
      store_cell(p, first, sums, i, half, to);
    }
  }
}

// Where rows are not made of aligned vectors, L2 is slow to piece sectors together. So a warp turns its sums over in
// shared memory, eight channels at a time, and its lanes store adjacent cells.
__device__ __forceinline__ void relay(const Params& p, const Item& item, Sums<kRun>& sums, float* buffer) {
  constexpr int kCells = 16 * kRun, kPitch = kRelayWords / 8, kTurns = ceil_div(kCells, 32),
                kTogether = kRun == 1 ? 2 : 1;
  const int lane = threadIdx.x % 32, own_channel = lane / kCells, first = item.column_block * kColumns + own_channel;
  T* image = p.target + item.n * p.out.stride_n + (item.group * kTargetChannels + first) * p.out_stride_c;
  int offsets[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int cell = turn * 32 + lane % kCells, run = threadIdx.x / 32 * 16 + cell / kRun;
    const Place own = place_of(run);
    const Reach at = p.out.reach(item.cell.d + own.d * D::kLattice, item.cell.h + own.h * H::kLattice,
                                 item.cell.w + (own.w + cell % kRun) * W::kLattice);
    offsets[turn] = run < kRuns && p.out.holds(at, {}) ? at.offset : -1;
  }
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4 * kRun; ++k) {
      const int i = k % kRun, half = k / kRun % 2, j = k / kRun / 2;
      buffer[sums.column(j) * kPitch + (half * 8 + lane / 4) * kRun + i] = sums.at(i, half, 2 * block + j);
    }
    __syncwarp();
#pragma unroll
    for (int c = 0; c < 8; c += kTogether)
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const bool real =
            offsets[turn] >= 0 && (kTargetChannels % kColumns == 0 || first + 8 * block + c < kTargetChannels);
        const T value = narrow<T>(buffer[(c + own_channel) * kPitch + turn * 32 + lane % kCells]);
        if (real) (image + (8 * block + c) * p.out_stride_c)[offsets[turn]] = value;
      }
  }
}

// The same for channels last with an odd number of channels. A warp turns over eight runs at a time, and its lanes
// store adjacent elements.
__device__ __forceinline__ void relay_last(const Params& p, const Item& item, Sums<kRun>& sums, float* buffer) {
  constexpr int kCells = 8 * kRun, kValues = kCells * kTargetChannels;
  const int lane = threadIdx.x % 32, first = item.group * kTargetChannels;
  int* offsets = reinterpret_cast<int*>(buffer);
  T *values = reinterpret_cast<T*>(offsets + kCells), *image = p.target + item.n * p.out.stride_n + first;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int run = threadIdx.x / 32 * 16 + half * 8 + lane / 4;
    const Place own = place_of(run);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Reach at =
          p.out.reach(item.cell.d + own.d * D::kLattice, item.cell.h + (own.h + kRunsDown * i) * H::kLattice,
                      item.cell.w + (own.w + !kRunsDown * i) * W::kLattice);
      const int cell = kRunsDown ? i * 8 + lane / 4 : lane / 4 * kRun + i;
      if (lane % 4 == 0) offsets[cell] = run < kRuns && p.out.holds(at, {}) ? at.offset : -1;
#pragma unroll
      for (int j = 0; j < kColumns / 4; ++j)
        if (const int c = sums.column(j); c < kTargetChannels)
          values[cell * kTargetChannels + c] = narrow<T>(sums.at(i, half, j));
    }
    __syncwarp();
#pragma unroll 8
    for (unsigned index = lane; index < kValues; index += 32) {
      const unsigned cell = quotient<kTargetChannels>(index);
      if (const int offset = offsets[cell]; offset >= 0)
        image[offset + int(index - cell * kTargetChannels)] = values[index];
    }
  }
}

}  // namespace
