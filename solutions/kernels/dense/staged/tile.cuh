// The tiles of the staged kernels, and their way into shared memory from either layout.
//
// Along each axis (D, H and W, the Cuts of cuts.py) a tile has kCells cells of the small side, kLattice apart.
// The taps fall into kGroups groups of kTaps, and the points of the big side that one group reaches from those cells
// lie kStep apart. Cell i meets tap j at point i * kCellPitch + j * kTapPitch.
#pragma once

#include "epilogue/visitor.cuh"
#include "kernels/dense/staged/ring.cuh"
#include "kernels/dense/taps.cuh"

namespace {

constexpr int kChunk = 16 / sizeof(T);  // Channels in one vector.
constexpr int kTapGroups = D::kGroups * H::kGroups * W::kGroups;

struct Place {
  int d, h, w;

  static __device__ Place of_tap_group(unsigned index) {
    return {int(index / (W::kGroups * H::kGroups)), int(index / W::kGroups % H::kGroups), int(index % W::kGroups)};
  }
};

template <class Axis>
__device__ constexpr int tap_of(int group, int j) {
  return group * Axis::kGroupStep + j * Axis::kTapStep;
}

template <class Axis>
__device__ int first_cell(unsigned tile) {
  return tile % Axis::kLattice + tile / Axis::kLattice * Axis::kLattice * Axis::kCells;
}

template <class Axis>
__device__ int first_point(int cell, int group) {
  return cell * Axis::kStride + tap_of<Axis>(group, 0) * Axis::kDilation - Axis::kBefore;
}

__device__ Place first_point(Place cell, Place group) {
  return {first_point<D>(cell.d, group.d), first_point<H>(cell.h, group.h), first_point<W>(cell.w, group.w)};
}

__host__ __device__ constexpr int bits_of(unsigned number) { return number ? 1 + bits_of(number / 2) : 0; }

// Of a number under 2^15, in two quick instructions.
template <unsigned kDivisor>
__device__ __forceinline__ unsigned quotient(unsigned number) {
  constexpr int kShift = 15 + bits_of(kDivisor - 1);
  return kDivisor & (kDivisor - 1) ? number * unsigned(ceil_div(1ull << kShift, kDivisor)) >> kShift
                                   : number / kDivisor;
}

struct Source {
  const T* data;
  Image image;
  int channel_bytes;

  Source(const T* data, const Tensor& t) : data(data), image(t), channel_bytes(t.stride.c * sizeof(T)) {}

  // In one instruction, where the compiler would take three.
  __device__ __forceinline__ const T* across(const T* from, int channels) const {
#ifdef KG_EMULATED
    return from + int64_t(channel_bytes) / int(sizeof(T)) * channels;
#else
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(channel_bytes), "r"(channels));
    __builtin_assume(__isGlobal(from));
    return from;
#endif
  }
};

// A tile is [chunk of channels][plane][row][point % kInterleave][point / kInterleave], in vectors. Asynchronous copies
// are slow unless adjacent chunks stay together, so there kAcross chunks lie side by side at each point, swizzled.
// A tensor map fills one box for each `point % kInterleave`, so with one that index comes before the plane.
// With kByPosition (float32) a tile is [four points][column] instead, where a column is one channel.
//
// A task is one point (with kPairs, two along w) in kOwnChunks chunks. Adjacent threads take kAcross adjacent chunks.
// With kEnters, its values pass through the prologue.
template <class Shape, bool kEnters = Fused::kPrologue>
struct Tile {
  static constexpr int kPerTask = 1 + Shape::kPairs, kSlots = ceil_div(Shape::kPoints + Shape::kSkew, kPerTask);
  static constexpr int kSets = Shape::kChunks / (Shape::kAcross * Shape::kOwnChunks);
  static constexpr int kTasks = kSets * Shape::kPlanes * Shape::kRows * kSlots * Shape::kAcross;
  static constexpr int kTurns = ceil_div(kTasks, kTeamThreads), kPieces = kChunk / Shape::kLoad;
  using Piece = Packed<T, Shape::kLoad * kPerTask>;
  static_assert(kTasks / Shape::kAcross < 1 << 14);

  static constexpr int kWidth = Shape::kAsynchronous ? Shape::kAcross : 1;

  // In vectors, before the swizzle.
  static __device__ constexpr int at(unsigned chunk, int plane, int row, unsigned point) {
    const int place = plane * Shape::kPlanePitch + row * Shape::kRowPitch +
                      point % Shape::kInterleave * Shape::kSubPitch + point / Shape::kInterleave;
    return chunk / kWidth * Shape::kChunkPitch + chunk % kWidth + place * kWidth;
  }
  static __device__ __forceinline__ uint4* find(const uint4* tile, int vector) {
    return swizzled<kWidth>(shared_address(tile) + 16 * vector);
  }
  static __device__ constexpr int channel(int column) {
    return Shape::kByPosition ? column % Shape::kChunks * 4 + column / Shape::kChunks : column;
  }

  struct Task {
    int chunk, plane, row, point;
    bool exists;

    __device__ __forceinline__ explicit Task(int turn) {
      const unsigned index = turn * kTeamThreads + Ring::team_thread(), slot = index / Shape::kAcross;
      const unsigned line = quotient<kSlots>(slot), planes = quotient<Shape::kRows>(line);
      const unsigned set = kSets > 1 ? quotient<Shape::kPlanes>(planes) : 0;
      chunk = Ring::team_thread() % Shape::kAcross + set * Shape::kAcross * Shape::kOwnChunks;
      point = (slot - line * kSlots) * kPerTask - Shape::kSkew;
      row = line - planes * Shape::kRows;
      plane = planes - set * Shape::kPlanes;
      exists = index < kTasks;
    }
  };

  const Source& source;
  const T* start;
  Place corner;
  int n, group;
  int channels;  // That are left in the group.

  __device__ __forceinline__ Tile(const Source& source, int n, int group, int slab, Place corner)
      : source(source),
        corner(corner),
        n(n),
        group(group),
        channels(Shape::kChannels - slab * Shape::kChunks * kChunk) {
    start =
        source.across(source.data + n * source.image.stride_n, group * Shape::kPitch + Shape::kChannels - channels) +
        source.image.reach(corner.d, corner.h, corner.w).offset;
  }

  __device__ __forceinline__ Reach reach_of(const Task& task) const {
    return source.image.reach(task.plane * Shape::kStepD, task.row * Shape::kStepH, task.point * Shape::kStepW);
  }
  __device__ __forceinline__ bool is_inside(const Task& task, const Reach& reach) const {
    return task.exists && source.image.holds({corner.d, corner.h, corner.w}, reach);
  }

  // Calls `access(own chunk, piece, address, inside)`.
  template <class Access>
  __device__ __forceinline__ void visit(const Task& task, Access access) const {
    const Reach reach = reach_of(task);
    const bool inside = is_inside(task, reach);
    const int first = task.chunk * kChunk;
    const T* from = Shape::kAdjacent ? start + (reach.offset + first) : source.across(start + reach.offset, first);
#pragma unroll
    for (int i = 0; i < Shape::kOwnChunks * kPieces; ++i) {
      const int c = i / kPieces * Shape::kAcross * kChunk + i % kPieces * Shape::kLoad;
      const bool real =
          Shape::kChannels % (Shape::kChunks * kChunk) == 0 || (c < Shape::kChannels && first + c < channels);
      access(i / kPieces, i % kPieces, Shape::kAdjacent ? from + c : source.across(from, c), inside && real);
    }
  }

  // Runs the prologue on a chunk. The compiler shares the loads of its operands among a thread's tasks.
  template <class Held = Part>
  __device__ __forceinline__ void enter(const Visitor& visitor, int own_plane, bool inside, bool exists, int chunk,
                                        uint32_t (&words)[4], Held stash = {}) const {
    const int plane = corner.d + (Shape::kPlanes > 1 ? own_plane : 0);
    const Cell cell{View::kBatchAsDepth ? min(plane, source.image.d - 1) : n, 0, inside};
    Sum<T> values[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = element_of<T>(words, j);
    visitor.enter<Shape::kChannels, Shape::kChannels % (Shape::kChunks * kChunk) == 0>(
        values, cell, group, Shape::kChannels - channels + chunk * kChunk, exists, stash);
    const auto rounded = Packed<T, kChunk>::round(values);
#pragma unroll
    for (int e = 0; e < 4; ++e) words[e] = sizeof(T) == 4 ? round_to_tf32(rounded.word[e]) : rounded.word[e];
  }

  __device__ __forceinline__ void deposit(uint4* tile, const Visitor& visitor, const Task& task, int chunk,
                                          const Piece (&pieces)[kPieces]) const {
#pragma unroll
    for (int i = 0; i < kPerTask; ++i) {
      // Of eight adjacent pairs, four store their second point first, so that all reach different banks.
      const int half = Shape::kPairs ? i ^ (Shape::kInterleave % 2 & threadIdx.x / 4) : 0, point = task.point + half;
      uint32_t words[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if constexpr (sizeof(T) == 2 && Shape::kLoad == 1) {
          words[e] = __byte_perm(pieces[2 * e].word[0], pieces[2 * e + 1].word[0], half ? 0x7632 : 0x5410);
        } else {
          words[e] = pieces[e / Piece::kWords].word[e % Piece::kWords];
        }
        if (sizeof(T) == 4 && !kEnters) words[e] = round_to_tf32(words[e]);
      }
      if constexpr (kEnters)
        enter(visitor, task.plane, is_inside(task, reach_of(task)), kSets == 1 || task.exists, chunk, words);
      if (!task.exists || (Shape::kPairs && !within(point, Shape::kPoints))) continue;
      if constexpr (Shape::kByPosition) {
        const unsigned place = at(0, task.plane, task.row, point);
        uint32_t* to = reinterpret_cast<uint32_t*>(tile + place / 4 * Shape::kChunkPitch + chunk) + place % 4;
#pragma unroll
        for (int e = 0; e < 4; ++e) to[4 * Shape::kChunks * e] = words[e];
      } else {
        tile[at(chunk, task.plane, task.row, point)] = make_uint4(words[0], words[1], words[2], words[3]);
      }
    }
  }

  // The team's part. It calls `await_room()` before its first write, but after the first loads into registers.
  template <class Await>
  __device__ __forceinline__ void load(uint4* tile, Await await_room, const Visitor& visitor = {}) const {
    if constexpr (Shape::kAsynchronous) {
      await_room();
      // A loader has a scheduler almost to itself, so only unrolling hides the latency of its arithmetic.
      constexpr int kTogether = ceil_div(kTurns, ceil_div(kTurns, 5));
#pragma unroll 1
      for (int first = 0; first < kTurns; first += kTogether) {
        const int once = forget_value(first);
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const Task task(once + i);
          T* to = reinterpret_cast<T*>(find(tile, at(task.chunk, task.plane, task.row, task.point)));
          visit(task, [&](int own, int, const T* from, bool inside) {
            stream_or_clear(to + at(own * Shape::kAcross, 0, 0, 0) * kChunk, from, inside, task.exists);
          });
        }
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < kTurns; first += Shape::kHeld) {
        Piece held[Shape::kHeld][Shape::kOwnChunks][kPieces] = {};
        // Working the tasks out each time takes fewer registers than keeping them.
        const int once = forget_value(first);
#pragma unroll
        for (int i = 0; i < Shape::kHeld; ++i)
          visit(Task(once + i), [&](int own, int piece, const T* from, bool inside) {
            if (inside) held[i][own][piece] = Piece::load(from);
          });
        if (first == 0) await_room();
        const int again = forget_value(first);
#pragma unroll
        for (int i = 0; i < Shape::kHeld; ++i) {
          const Task task(again + i);
#pragma unroll
          for (int own = 0; own < Shape::kOwnChunks; ++own)
            deposit(tile, visitor, task, task.chunk + own * Shape::kAcross, held[i][own]);
        }
      }
    }
  }
};

}  // namespace
