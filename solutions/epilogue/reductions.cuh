// The reductions of a chain: across the channels of a cell, and over the cells of a tile into a partial result.
#pragma once

#include "epilogue/functions.cuh"
#include "epilogue/tile.cuh"

struct OfSum {
  static constexpr float kStart = 0;
  static __device__ __forceinline__ float join(float a, float b) { return a + b; }
};

struct OfMax {
  static constexpr float kStart = -__builtin_huge_valf();
  static __device__ __forceinline__ float join(float a, float b) { return fast::max(a, b); }
};

struct OfMin {
  static constexpr float kStart = __builtin_huge_valf();
  static __device__ __forceinline__ float join(float a, float b) { return fast::min(a, b); }
};

// Joins the lanes whose numbers differ in the bits from kFirst to under kEnd. Each of them gets the same result.
template <class Kind, int kFirst, int kEnd>
__device__ __forceinline__ float join_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value = Kind::join(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

struct FourLanes {
  static __device__ __forceinline__ bool is_first() { return threadIdx.x % 4 == 0; }

  // Gives each of them the results over all their channels.
  template <class Kind, int kCells>
  static __device__ __forceinline__ void join(float (&values)[kCells]) {
#pragma unroll
    for (int i = 0; i < kCells; ++i) values[i] = join_lanes<Kind, 1, 4>(values[i]);
  }
};

struct OneLane {
  static __device__ __forceinline__ bool is_first() { return true; }
};

// Writes a cell's result across the tile's own channels. The tensor is samples by positions by the words of such parts.
template <class Tile, int kWords>
__device__ __forceinline__ void write_part(const Strided& to, const Tile& t, int i, const float (&words)[kWords]) {
  const Cell& cell = t.cells[i];
  if (!cell.real || !Tile::Sharers::is_first()) return;
  float* first = static_cast<float*>(to.data) + cell.n * to.n + cell.position * to.c;
#pragma unroll
  for (int k = 0; k < kWords; ++k) first[(t.part.of_channels * kWords + k) * to.position] = words[k];
}

template <class Kind>
struct Total;

// What the partial results of a tile have in common. Each has kWords words, at adjacent positions of its tensor.
template <class Tile>
struct Census {
  static constexpr int kLanes = Tile::kFragments ? 32 : 4;
  const Tile& t;
  float count = 0;
  int first_lane = 0;  // With this thread's channels, and if possible a first cell that is real.

  __device__ __forceinline__ explicit Census(const Tile& t) : t(t) {
#pragma unroll
    for (const Cell& cell : t.cells) count += cell.real;
    count = join_lanes<OfSum, 4, kLanes>(count);
    if constexpr (Tile::kFragments)
      first_lane = (__ffs(__ballot_sync(~0u, t.cells[0].real)) - 1 & 28) + threadIdx.x % 4;
  }

  template <class Kind>
  __device__ __forceinline__ Total<Kind> start(int, int) const {
    return {};
  }

  // Of the lanes that share a channel, each of the first few writes one word. Their channels lie side by side.
  template <int kWords>
  __device__ __forceinline__ void write(const Strided& to, int j, const float (&words)[kWords]) const {
    float* first = static_cast<float*>(to.data) + t.part.n * to.n + t.part.index * (kWords * to.position);
    if constexpr (Tile::kFragments) {
      const int own = threadIdx.x % 32 / 4;
      const float word = own == 0 ? words[0] : own == 1 ? words[1 % kWords] : words[2 % kWords];
      if (t.channel(j).real && own < kWords) (first + own * to.position)[t.channel(j).index] = word;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) first[t.channel(j).index * to.c + i * to.position] = words[i];
    }
  }
};

// One channel's total over cells. `add` takes a thread's cells in order, and `join` another partial result.
template <class Kind>
struct Total {
  static constexpr int kWords = 1;
  float words[kWords] = {Kind::kStart};

  template <class Tile>
  __device__ __forceinline__ void add(const Census<Tile>& census, int i, float value) {
    if (census.t.cells[i].real) words[0] = Kind::join(words[0], value);
  }
  template <class Tile>
  __device__ __forceinline__ void write(const Census<Tile>& census, const Strided& to, int j) {
    words[0] = join_lanes<Kind, 4, Census<Tile>::kLanes>(words[0]);
    census.write(to, j, words);
  }
  __device__ __forceinline__ void join(const float (&other)[kWords]) { words[0] = Kind::join(words[0], other[0]); }
};

// The count, the mean, and the sum of the squared distances from the mean. A tile measures from one of its own values,
// so that nothing cancels where the mean is far larger than the spread.
struct OfMoments {};

template <>
struct Total<OfMoments> {
  static constexpr int kWords = 3;
  float words[kWords] = {}, origin = 0;

  template <class Tile>
  __device__ __forceinline__ void add(const Census<Tile>& census, int i, float value) {
    if (i == 0) origin = census.t.cells[0].real ? value : 0;
    if (i == 0 && Tile::kFragments) origin = __shfl_sync(~0u, origin, census.first_lane);
    const float distance = census.t.cells[i].real ? __fsub_rn(value, origin) : 0;
    words[1] += distance, words[2] += distance * distance;
  }
  template <class Tile>
  __device__ __forceinline__ void write(const Census<Tile>& census, const Strided& to, int j) {
    const float sum = join_lanes<OfSum, 4, Census<Tile>::kLanes>(words[1]);
    const float shift = sum * fast::normal_reciprocal(fmaxf(census.count, 1));
    const float squares = fast::max(join_lanes<OfSum, 4, Census<Tile>::kLanes>(words[2]) - sum * shift, 0);
    const float found[] = {census.count, origin + shift, squares};
    census.write(to, j, found);
  }
  __device__ __forceinline__ void join(const float (&other)[kWords]) {
    const float distance = other[1] - words[1], count = words[0] + other[0];
    const float share = words[0] ? other[0] * fast::normal_reciprocal(count) : 1;
    words[2] += other[2] + distance * share * words[0] * distance;
    words[1] += distance * share;
    words[0] = count;
  }
};
