// The way out for sums whose chain has totals over space. The target is in channels last.
//
// A consumer rounds its sums into a tray in shared memory, which frees their registers. A crew of 128 threads then
// walks over the tray as elementwise/walk.cu does over a tensor. That crew is the consumer itself, or with kApart a
// warpgroup that takes both trays in turn, while the consumers go on to the next item.
//
// A crew that works apart has too few warps to wait for DRAM. So each of its threads copies its vectors of the large
// operands into a queue of its own, kQueueDepth batches of rows before it needs them, and on into the next tray.
#pragma once

#include "kernels/dense/staged/outputs.cuh"

namespace {

constexpr int kTrayRows = 64 * kRun, kAcross = kColumns / kChunk, kAlong = 128 / kAcross;
constexpr int kTrayBatches = ceil_div(kTrayRows, kTrayBatch* kAlong);
static_assert(kTargetLast && kStore == kChunk && !kPools && kQueueDepth <= kTrayBatches && (kApart || !kQueued));

struct TrayShape : TileShape<kTrayBatch, kChunk, false, 1, kChunk> {
  static constexpr bool kQueues = kQueued > 0;
};

// One consumer's part of an item.
struct Share {
  int index, consumer;

  // That which a crew that works apart takes next.
  __device__ Share next() const { return {int(index + consumer * gridDim.x), 1 - consumer}; }
};

// A thread's place in its crew, and the channels of an item.
struct Seat : Crew {
  int n, first, channels;

  // All the items of a block that persists have the same sample and channels.
  __device__ Seat(const Params& p, int index, int thread) : Seat(Item(p, kPersists ? blockIdx.x : index), thread) {}
  __device__ Seat(const Item& item, int thread)
      : Crew{kAcross, kAlong, thread % kAcross, thread / kAcross, thread, 128},
        n(item.n),
        first(item.group * kTargetChannels + item.column_block * kColumns),
        channels(min(kTargetChannels - item.column_block * kColumns, kColumns)) {}

  __device__ int channel() const { return first + own * kChunk; }
  __device__ bool works() const {
    return (128 % kAcross == 0 || lane < kAlong) && (kTargetChannels % kColumns == 0 || own * kChunk < channels);
  }
  __device__ bool has_row(int batch, int i) const {
    return kTrayRows % (kTrayBatch * kAlong) == 0 || (batch * kTrayBatch + i) * kAlong + lane < kTrayRows;
  }
  __device__ int row(int batch, int i) const {
    return has_row(batch, i) ? (batch * kTrayBatch + i) * kAlong + lane : 0;
  }
};

// What a thread keeps from batch to batch: its totals, and its queue, which is [batch][row][operand][thread].
struct Walker : Running<Fused, kChunk, 128> {
  uint4* queue;
  int oldest = 0, stand_in = 0;  // A batch of the queue, and the row of it that takes the first one's place.

  __device__ uint4* queued(int i, int operand) const {
    return queue + ((oldest * kTrayBatch + (i ? i : stand_in)) * kQueued + operand) * 128;
  }

  // Starts to refill the oldest batch.
  __device__ __forceinline__ void fetch(const Params& p, const Seat& seat, const int64_t* offsets, int batch) {
    stand_in = 0;
#pragma unroll
    for (int i = 0; i < kTrayBatch; ++i) {
      const int64_t offset = offsets[seat.row(batch, i)] + seat.channel();
      Fused::each_queued([&](int tensor, int operand) KG_INLINE {
        const T* const from = static_cast<const T*>(p.visitor.further.tensors[tensor].data) + offset;
        if (seat.works()) copy_async(queued(i, operand), reinterpret_cast<const uint4*>(from));
      });
    }
    end_copies();
    oldest = oldest + 1 < kQueueDepth ? oldest + 1 : 0;
  }
};

// It holds three barriers, the sample and the position of each row, and the rows. Totals then meet in those. For a
// queue it also says where each row starts in the target, and each row of the next share.
class Tray {
  static constexpr int kHead = 3 + kTrayRows / 2 + (kQueued ? kTrayRows : 0);
  static_assert(kTrayVectors >= kHead + kTrayRows * kAcross);
  static_assert(4 * (kTrayVectors - kHead) >= Walker::kRoomWords);
  uint4* start;

  __device__ Barrier& barrier(int index) const { return reinterpret_cast<Barrier*>(start)[index]; }
  __device__ Barrier& filled() const { return barrier(0); }
  __device__ Barrier& emptied() const { return barrier(1); }
  __device__ int2& place(int row) const { return reinterpret_cast<int2*>(start + 3)[row]; }
  __device__ int64_t* offsets(bool of_next) const {
    return reinterpret_cast<int64_t*>(start + 3) + (1 + of_next) * kTrayRows;
  }
  // Two adjacent rows start half of the banks apart.
  __device__ T* vector(unsigned row, int column) const {
    return reinterpret_cast<T*>(start + kHead + row * kAcross + (kAcross % 8 ? column : column ^ row % 2 * 4));
  }
  static __device__ __forceinline__ int64_t offset_of(const Params& p, const Cell& cell) {
    const int64_t sample_pitch = View::kBatchAsDepth ? p.out.stride_d : p.out.stride_n;
    return cell.n * sample_pitch + int64_t(cell.position) * int(p.groups.value * kTargetChannels);
  }

  __device__ __forceinline__ void run_chain(const Params& p, const Seat& seat, int batch, Walker& walker) const {
    Cell cells[kTrayBatch];
    float values[kTrayBatch][kChunk];
    int rows[kTrayBatch];
#pragma unroll
    for (int i = 0; i < kTrayBatch; ++i) {
      const int2 own = place(rows[i] = seat.row(batch, i));
      cells[i] = {View::kBatchAsDepth ? own.x : seat.n, max(own.y, 0), seat.has_row(batch, i) && own.y >= 0};
    }
    // Moments are measured from the first cell, so that one stands for a real one if any is.
#pragma unroll
    for (int i = 1; i < (Fused::kMoments ? kTrayBatch : 0); ++i)
      if (!cells[0].real && cells[i].real)
        rows[0] = rows[i], walker.stand_in = i, cells[0].n = cells[i].n, cells[0].position = cells[i].position;
#pragma unroll
    for (int i = 0; i < kTrayBatch; ++i) {
      const auto packed = Packed<T, kChunk>::load(vector(rows[i], seat.own));
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[i][j] = element_of<T>(packed.word, j);
    }
    p.visitor.visit<TrayShape>([&](int i) KG_INLINE { return cells[i]; },
                               [&](int j) KG_INLINE { return Channel{seat.channel() + j, true}; },
                               [&](int i, int j) KG_INLINE -> float& { return values[i][j]; }, &walker);
#pragma unroll
    for (int i = 0; i < (Fused::kStores ? kTrayBatch : 0); ++i)
      store_if(cells[i].real, Packed<T, kChunk>::round(values[i]),
               p.target + seat.channel() + (kQueued ? offsets(false)[rows[i]] : offset_of(p, cells[i])));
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
    const Share share{forget_value(index), int(thread / 128)};
    // After the block's last share, the queue fetches another one of this item in vain.
    const Item item(p, share.index), next(p, share.next().index < p.items ? share.next().index : share.index);
#pragma unroll
    for (int turn = 0; turn < 2 * kRun; turn += 4) {
      const int i = min(turn + lane % 4, 2 * kRun - 1);
      const Cell cell = own_cell<1, 1>(item, i, p.out, thread);
      if (turn + lane % 4 != i) continue;
      place(row_of(i)) = {cell.n, cell.real ? cell.position : -1};
      if (!kQueued) continue;
      offsets(false)[row_of(i)] = offset_of(p, cell);
      offsets(true)[row_of(i)] = offset_of(p, own_cell<1, 1>(next, i, p.out, thread ^ 128));
    }
    filled().arrive();
  }

  // Fills the queue from the block's first tray.
  __device__ __forceinline__ void prime(const Params& p, Walker& walker) const {
    filled().await(0);
#pragma unroll 1
    for (int batch = 0; batch < kQueueDepth; ++batch)
      walker.fetch(p, Seat(p, blockIdx.x, threadIdx.x % 128), offsets(false), batch);
  }

  __device__ __forceinline__ void finish(const Params& p, Share share, uint32_t parity, Walker& walker) const {
    const int thread = (kApart ? threadIdx.x : forget_value(threadIdx.x)) % 128u;
    const bool is_last = share.consumer == 1 && share.next().index >= p.items;
    const Seat seat(p, share.index, thread), next(p, is_last ? share.index : share.next().index, thread);
    filled().await(parity);
#pragma unroll 1
    for (int batch = 0; batch < kTrayBatches; ++batch) {
      if constexpr (kQueued > 0) await_batches<kQueueDepth - 1>();
      if (seat.works()) run_chain(p, seat, batch, walker);
      const bool passes = batch + kQueueDepth >= kTrayBatches;
      if (kQueued) walker.fetch(p, passes ? next : seat, offsets(passes), batch + kQueueDepth - passes * kTrayBatches);
    }
    if (!kPersists || is_last) {
      const int part = kPersists ? blockIdx.x / (kColumnBlocks * p.groups.value)
                                 : tile_of(p, share.index) * kConsumers + share.consumer;
      uint32_t meetings = 0;  // Each total has two.
      walker.close(p.visitor.further.tensors, {seat.n, part}, seat.first, seat.channels, seat,
                   reinterpret_cast<float*>(start + kHead),
                   [&] { barrier(2).arrive(), barrier(2).await(meetings++ % 2); });
      static_cast<Walker::Running&>(walker) = {};
    }
    emptied().arrive();
  }
};

// The work of the crew that works apart.
__device__ __forceinline__ void walk_trays(const Params& p, uint4* spare) {
  Walker walker;
  walker.queue = spare + 2 * kTrayVectors + threadIdx.x % 128;
  if (kQueued) Tray(spare, 0).prime(p, walker);
  Share share{int(blockIdx.x), 0};
#pragma unroll 1
  for (int turn = 0; share.index < p.items; ++turn, share = share.next())
    Tray(spare, share.consumer).finish(p, share, turn / 2 % 2, walker);
  if (kQueued) await_copies();
}

}  // namespace
