// The way out for the sums of gemm.cu. In each channel an item's targets are one stretch of memory, or with
// kStretches > 1 one for each phase along h. They are put together in shared memory, kHeldChannels channels at a time
// and each as far from a vector's border as in the target, and then leave in one bulk copy each.
#pragma once

#include "dense/flat/lines.cuh"

namespace {

constexpr int kChunk = 16 / sizeof(T);

// A thread has the sums of kRun adjacent cells, in each phase that has taps.
using CellSums = Sums<kRun * H::kSlots * W::kSlots>;

__device__ constexpr int sum_of(int i, int slot_h, int slot_w) { return (i * H::kSlots + slot_h) * W::kSlots + slot_w; }

class Stretches {
  const Params& p;
  const Item& item;
  T *buffer, *first;  // The second is where the first channel's stretch starts.
  int first_channel, channels, row, begin, end;

  __device__ int position(int h, int w) const {
    return min(h * H::kPhases * p.out.w + min(w * W::kPhases, p.out.w), p.out.h * p.out.w);
  }
  __device__ T* target(int channel, int stretch) const { return first + channel * p.out_stride.c + stretch * p.out.w; }
  __device__ int skew(int channel, int stretch) const {
    return kStore == kChunk ? 0 : reinterpret_cast<uintptr_t>(target(channel, stretch)) % 16 / sizeof(T);
  }
  __device__ T* held(int channel, int stretch) const {
    return buffer + channel % kHeldChannels * kChannelPitch + stretch * kStretchPitch;
  }

 public:
  __device__ __forceinline__ Stretches(const Params& p, const Item& item, T* buffer)
      : p(p),
        item(item),
        buffer(buffer),
        first_channel(item.group * kTargetChannels + item.column_block * kColumns),
        channels(kTargetChannels % kColumns ? kTargetChannels - item.column_block * kColumns : kColumns),
        row(item.first_cell) {
    int next_row = item.first_cell + p.tile_cells;
    const int w = p.row_cells.peel(row), next_w = p.row_cells.peel(next_row);
    begin = position(row, w);
    end = kStretches > 1 ? position(row, w + p.tile_cells) : position(next_row, next_w);
    first = p.target + item.n * p.out_stride.n + first_channel * p.out_stride.c + item.plane * p.out_stride.d + begin;
  }

  __device__ __forceinline__ void deposit(CellSums& sums, int round) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int cell = (threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4) * kRun;
      int cell_h = item.first_cell + cell;
      const int w = p.row_cells.peel(cell_h) * W::kPhases;
#pragma unroll
      for (int phase_h = 0; phase_h < H::kPhases; ++phase_h) {
        const int h = cell_h * H::kPhases + phase_h, stretch = kStretches > 1 ? phase_h : 0;
        const int at = (h - stretch) * p.out.w + w - begin;
#pragma unroll
        for (int i = 0; i < kRun * W::kPhases; i += kStore) {
          if (cell >= p.tile_cells || h >= p.out.h || w + i >= p.out.w) continue;
#pragma unroll
          for (int own = 0; own < kHeldChannels / 4; ++own) {
            const int j = round * kHeldChannels / 4 + own, channel = sums.column(j);
            const bool real = kTargetChannels % kColumns == 0 || channel < channels;
            float values[kStore];
#pragma unroll
            for (int e = 0; e < kStore; ++e) {
              const int slot_h = H::slot(phase_h), slot_w = W::slot((i + e) % W::kPhases);
              const float sum = slot_h < 0 || slot_w < 0
                                    ? p.visitor.start<0>(0, first_channel + channel, real)
                                    : sums.at(sum_of((i + e) / W::kPhases, slot_h, slot_w), half, j);
              values[e] =
                  Visitor::finish(sum, {item.n, first_channel + channel, item.plane, h, w + i + e}, p.out, real);
            }
            // Channels that are 8 apart have the same skew.
            const int own_channel = sums.column(j % 2);
            Packed<T, kStore>::round(values).store(held(own_channel, stretch) + own / 2 * 8 * kChannelPitch +
                                                   skew(own_channel, stretch) + at + i);
          }
        }
      }
    }
  }

  // Of the threads that share a stretch, one copies its whole vectors, and the others the elements at its two ends.
  __device__ __forceinline__ void send(int round) const {
    constexpr int kSharers = 2 * kChunk;
    const int lane = threadIdx.x % kSharers;
#pragma unroll 1
    for (unsigned i = threadIdx.x / kSharers; i < kHeldChannels * kStretches; i += 128 * kConsumers / kSharers) {
      const int channel = round * kHeldChannels + i / kStretches, stretch = i % kStretches;
      if (channel >= channels || row * H::kPhases + stretch >= p.out.h) continue;
      const T* from = held(channel, stretch) + skew(channel, stretch);
      T* to = target(channel, stretch);
      const int count = end - begin, head = min(-skew(channel, stretch) & (kChunk - 1), count);
      const int vectors = (count - head) / kChunk;
      const int at = lane < kChunk ? lane : head + vectors * kChunk + lane - kChunk;
      if (kStore < kChunk && at < (lane < kChunk ? head : count)) to[at] = from[at];
      if (lane == 0 && vectors) start_store(to + head, from + head, vectors);
    }
  }
};

}  // namespace
