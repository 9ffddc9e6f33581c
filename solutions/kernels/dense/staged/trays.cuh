// The way out for sums whose chain has totals over space. The target is in channels last.
//
// A consumer rounds its sums into a tray in shared memory, which frees their registers. A crew of 128 threads then
// walks over the tray as elementwise/walk.cu does over a tensor. That crew is the consumer itself, or with kApart a
// warpgroup that takes both trays in turn, while the consumers go on to the next item.
#pragma once

#include "kernels/dense/staged/outputs.cuh"

namespace {

constexpr int kTrayRows = 64 * kRun, kAcross = kColumns / kChunk, kAlong = 128 / kAcross;
using TrayTotals = Running<Fused, kChunk, 128>;
static_assert(kTargetLast && kStore == kChunk && !kPools);

// It holds three barriers, the sample and the position of each row, and the rows. Totals then meet in those.
class Tray {
  static constexpr int kHead = 3 + kTrayRows / 2;
  static_assert(kTrayVectors >= kHead + kTrayRows * kAcross);
  static_assert(4 * (kTrayVectors - kHead) >= TrayTotals::kRoomWords);
  uint4* start;

  __device__ Barrier& barrier(int index) const { return reinterpret_cast<Barrier*>(start)[index]; }
  __device__ Barrier& filled() const { return barrier(0); }
  __device__ Barrier& emptied() const { return barrier(1); }
  __device__ int2& place(int row) const { return reinterpret_cast<int2*>(start + 3)[row]; }
  // Two adjacent rows start half of the banks apart.
  __device__ T* vector(unsigned row, int column) const {
    return reinterpret_cast<T*>(start + kHead + row * kAcross + (kAcross % 8 ? column : column ^ row % 2 * 4));
  }

 public:
  __device__ Tray(uint4* spare, int consumer) : start(spare + consumer * kTrayVectors) {}

  __device__ void reset() const {
    for (int i = 0; i < 3; ++i) barrier(i).reset(128);
  }

  // The parity counts the block's items.
  __device__ __forceinline__ void fill(const Params& p, int index, Sums<kRun>& sums, uint32_t parity) const {
    const unsigned thread = forget_value(threadIdx.x);  // No register is free to keep what follows from it.
    const int lane = thread % 32, first = thread / 32 % 4 * 16 + lane / 4;
    constexpr int kOwn = kAcross / 4;
    Packed<T, kChunk> rounded[2 * kRun * kOwn];
#pragma unroll
    for (int k = 0; k < 2 * kRun * kOwn; ++k) {
      float values[kChunk];
#pragma unroll
      for (int e = 0; e < kChunk; ++e) values[e] = sums.at(k / kOwn % kRun, k / kOwn / kRun, k % kOwn * kChunk + e);
      rounded[k] = Packed<T, kChunk>::round(values);
    }
    const auto row_of = [&](int i) { return i % kRun * 64 + i / kRun * 8 + first; };
    emptied().await(parity ^ 1);
#pragma unroll
    for (int k = 0; k < 2 * kRun * kOwn; ++k) rounded[k].store(vector(row_of(k / kOwn), k % kOwn * 4 + lane % 4));
    const Item item(p, forget_value(index));
#pragma unroll
    for (int turn = 0; turn < 2 * kRun; turn += 4) {
      const int i = min(turn + lane % 4, 2 * kRun - 1);
      const Cell cell = own_cell<1, 1>(item, i, p.out, thread);
      if (turn + lane % 4 == i) place(row_of(i)) = {cell.n, cell.real ? cell.position : -1};
    }
    filled().arrive();
  }

  __device__ __forceinline__ void finish(const Params& p, int index, int consumer, uint32_t parity,
                                         TrayTotals& totals) const {
    const Item item(p, index);
    const int thread = (kApart ? threadIdx.x : forget_value(threadIdx.x)) % 128u,
              channels = min(kTargetChannels - item.column_block * kColumns, kColumns);
    const Crew crew{kAcross, kAlong, thread % kAcross, thread / kAcross, thread, 128};
    const int first = item.group * kTargetChannels + item.column_block * kColumns, c = first + crew.own * kChunk;
    const int pitch = p.groups.value * kTargetChannels;
    const int64_t sample_pitch = View::kBatchAsDepth ? p.out.stride_d : p.out.stride_n;
    const bool works = crew.lane < kAlong && crew.own * kChunk < channels;
    filled().await(parity);
#pragma unroll 1
    for (int done = works ? crew.lane : kTrayRows; done < kTrayRows; done += kTrayBatch * kAlong) {
      Cell cells[kTrayBatch];
      float values[kTrayBatch][kChunk];
      int rows[kTrayBatch];
#pragma unroll
      for (int i = 0; i < kTrayBatch; ++i) {
        const bool exists = kTrayRows % (kTrayBatch * kAlong) == 0 || done + i * kAlong < kTrayRows;
        const int2 own = place(rows[i] = exists ? done + i * kAlong : done);
        cells[i] = {View::kBatchAsDepth ? own.x : item.n, max(own.y, 0), exists && own.y >= 0};
      }
      // Moments are measured from the first cell, so that one stands for a real one if any is.
#pragma unroll
      for (int i = 1; i < kTrayBatch; ++i)
        if (!cells[0].real && cells[i].real)
          rows[0] = rows[i], cells[0].n = cells[i].n, cells[0].position = cells[i].position;
#pragma unroll
      for (int i = 0; i < kTrayBatch; ++i) {
        const auto packed = Packed<T, kChunk>::load(vector(rows[i], crew.own));
#pragma unroll
        for (int j = 0; j < kChunk; ++j) values[i][j] = element_of<T>(packed.word, j);
      }
      p.visitor.visit<TileShape<kTrayBatch, kChunk, false, 1, kChunk>>(
          [&](int i) KG_INLINE { return cells[i]; }, [&](int j) KG_INLINE { return Channel{c + j, true}; },
          [&](int i, int j) KG_INLINE -> float& { return values[i][j]; }, &totals);
#pragma unroll
      for (int i = 0; i < (Fused::kStores ? kTrayBatch : 0); ++i)
        store_if(cells[i].real, Packed<T, kChunk>::round(values[i]),
                 p.target + (cells[i].n * sample_pitch + c) + int64_t(cells[i].position) * pitch);
    }
    if (!kPersists || (consumer == 1 && index + gridDim.x >= p.items)) {
      const int part =
          kPersists ? blockIdx.x / (kColumnBlocks * p.groups.value) : tile_of(p, index) * kConsumers + consumer;
      uint32_t meetings = 0;  // Each total has two.
      totals.close(p.visitor.further.tensors, {item.n, part}, first, channels, crew,
                   reinterpret_cast<float*>(start + kHead),
                   [&] { barrier(2).arrive(), barrier(2).await(meetings++ % 2); });
      totals = {};
    }
    emptied().arrive();
  }
};

}  // namespace
