// A thread's sums as a chain sees them, whichever kernel made them, and the further tensors that it reads and writes.
#pragma once

#include "kernels/primitives/launch.cuh"

// Where a value lies in the layer's output. The position counts through the depth, the rows and the columns.
struct Site {
  int64_t n, c, position;
};

struct Cell {
  struct Place {
    int n, d, h, w;
  };

  int n, position;
  bool real;
  Place at = {};  // Along the axes that the kernel sees.
};

// One that is not `real` lies in a tile's overhang. It has the index of one that is.
struct Channel {
  int index;
  bool real;

  static __device__ Channel of(int index, bool real) { return {real ? index : 0, real}; }
};

// Names the partial results to which a tile adds up: over space, where all its cells lie in sample `n`, and across
// channels.
struct Part {
  int n, index, of_channels = 0;
};

// A prologue's operands close at hand, as [operand][vector of a tile's channels][tile]. `own` is this tile's first.
// With kCopies, the chain only starts their copies.
template <int kTiles, bool kCopies>
struct Stash {
  static constexpr bool kFills = kCopies;
  uint4* own;

  __device__ uint4* at(int operand, int vector) const {
    return own + (operand * (sizeof(T) == 2 ? 2 : 1) + vector) * kTiles;
  }
};

// The threads that have the same cells in other channels. reductions.cuh defines these two.
struct FourLanes;
struct OneLane;

// A thread has kCells by kChannels values. They fall into groups of kCellVector cells or kChannelVector channels, each
// of which is one aligned vector of the target. With kFragments a warp works as in mma.cuh: four adjacent lanes have
// the same cells, and lanes that are four apart have the same channels.
template <int kCellCount, int kChannelCount, bool kAreFragments = false, int kAlongCells = 1, int kAlongChannels = 1,
          class Threads = std::conditional_t<kAreFragments, FourLanes, OneLane>>
struct TileShape {
  using Sharers = Threads;
  static constexpr int kCells = kCellCount, kChannels = kChannelCount;
  static constexpr int kCellVector = kAlongCells, kChannelVector = kAlongChannels;
  static constexpr bool kFragments = kAreFragments, kQueues = false;
};

// `at(i, j)` is the value of `cells[i]` in `channel(j)`, which the chain may overwrite. Its totals go to a Part, or on
// into those of running.cuh.
template <class Shape, class Channels, class Values, class Totals>
struct SumTile : Shape {
  Cell cells[Shape::kCells];
  Channels channel;
  Values at;
  Totals part;

  template <class Cells>
  __device__ __forceinline__ SumTile(Cells cell, Channels channel, Values at, Totals part)
      : channel(channel), at(at), part(part) {
#pragma unroll
    for (int i = 0; i < Shape::kCells; ++i) cells[i] = cell(i);
  }
};

// When a kernel shows a tile to the chains. The prologue sees values of the source as they enter, in its channels.
// Before a tile's sums exist, the chains can have their large operands brought into L2. Sums that leave for other
// threads are only mended, and those threads show them again.
enum class Moment { kEntering, kAhead, kLeaving, kSummed, kPooled };

// A tensor of samples by channels by positions. ops/fused.py packs these, and Further.
struct Strided {
  void* data;
  int64_t n, c, position;
};

template <int kTensors>
struct Further {
  int64_t d, h, w;  // The layer's output, before any pool.
  Strided tensors[kTensors + !kTensors];
};
