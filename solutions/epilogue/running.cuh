// Totals over space for a thread that keeps its channels and walks over many tiles of cells. They run on in its
// registers, and the threads meet only once, at the end.
#pragma once

#include "epilogue/reductions.cuh"

// The threads that leave one partial result. `across` of them have other channels, and `along` other cells.
struct Crew {
  int across, along;
  int own, lane;  // This thread's place among those. One with a `lane` past the last has no cells.
  int thread, threads;
};

// What one channel has gathered. Moments are measured from the first value of the first tile that has a real cell.
template <class Kind>
struct Tally {
  float (&words)[3];

  __device__ __forceinline__ void clear() const {
    words[1] = words[2] = 0;
    if constexpr (std::is_same_v<Kind, OfMoments>) {
      words[0] = 0;
    } else {
      words[0] = Kind::kStart;
    }
  }
  template <class Census>
  __device__ __forceinline__ void add(const Census& census, int i, float value) const {
    const bool real = census.t.cells[i].real;
    if constexpr (std::is_same_v<Kind, OfMoments>) {
      if (i == 0) words[0] = census.is_first ? value : words[0];
      const float distance = real ? __fsub_rn(value, words[0]) : 0;
      words[1] += distance, words[2] += distance * distance;
    } else {
      words[0] = real ? Kind::join(words[0], value) : words[0];
    }
  }
  template <class Census>
  __device__ __forceinline__ void write(const Census&, const Strided&, int) const {}
};

// A tile names one of these where others name their Part. `Chains` is the struct Fused.
template <class Chains, int kChannels, int kMostThreads>
struct Running {
  // The pitch spreads a thread's channels over the banks.
  static constexpr int kPitch = kMostThreads + 4, kRoomWords = (2 * kChannels + 1) * kPitch;
  float count = 0;
  float words[Chains::kTotals + !Chains::kTotals][kChannels][3];

  __device__ __forceinline__ Running() {
    Chains::each_total([&](auto kind, int slot) KG_INLINE {
#pragma unroll
      for (int j = 0; j < kChannels; ++j) Tally<decltype(kind)>{words[slot][j]}.clear();
    });
  }

  // Writes the crew's results in so many channels from `first` on. All of its threads must call it, and `meet` is
  // their barrier.
  template <class Meet>
  __device__ __forceinline__ void close(const Strided* tensors, Part part, int first, int channels, const Crew& crew,
                                        float* room, Meet meet) const {
    Chains::each_total([&](auto kind, int slot) KG_INLINE {
      using Kind = decltype(kind);
      meet();
      if (crew.lane < crew.along) show<Kind>(words[slot], room + crew.lane * crew.across + crew.own);
      meet();
      const Strided& to = tensors[Chains::kTensors - Chains::kTotals + slot];
      constexpr int kWords = Total<Kind>::kWords;
      float* const result = static_cast<float*>(to.data) + part.n * to.n + part.index * (kWords * to.position);
#pragma unroll 1
      for (int c = crew.thread; c < channels; c += crew.threads) {
        const Total<Kind> total = joined<Kind>(room + c / kChannels, c % kChannels, crew);
#pragma unroll
        for (int i = 0; i < kWords; ++i) result[(first + c) * to.c + i * to.position] = total.words[i];
      }
    });
  }

 private:
  template <class Kind>
  __device__ __forceinline__ void show(const float (&own)[kChannels][3], float* room) const {
    const float share = fast::normal_reciprocal(fmaxf(count, 1));
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      if constexpr (std::is_same_v<Kind, OfMoments>) {
        const float shift = own[j][1] * share;
        room[j * kPitch] = count > 0 ? own[j][0] + shift : 0;
        room[(kChannels + j) * kPitch] = fast::max(own[j][2] - own[j][1] * shift, 0);
        room[2 * kChannels * kPitch] = count;
      } else {
        room[j * kPitch] = own[j][0];
      }
    }
  }

  template <class Kind>
  static __device__ __forceinline__ Total<Kind> joined(const float* room, int j, const Crew& crew) {
    Total<Kind> total;
    float origin = 0, sum = 0;
#pragma unroll 4
    for (int lane = 0; lane < crew.along; ++lane, room += crew.across) {
      if constexpr (std::is_same_v<Kind, OfMoments>) {
        const float cells = room[2 * kChannels * kPitch], mean = room[j * kPitch];
        if (total.words[0] == 0) origin = mean;
        const float distance = mean - origin, weighted = cells * distance;
        total.words[0] += cells, sum += weighted;
        total.words[2] += room[(kChannels + j) * kPitch] + weighted * distance;
      } else {
        total.join({room[j * kPitch]});
      }
    }
    if constexpr (std::is_same_v<Kind, OfMoments>) {
      const float shift = sum * fast::normal_reciprocal(fmaxf(total.words[0], 1));
      total.words[1] = origin + shift, total.words[2] = fast::max(total.words[2] - sum * shift, 0);
    }
    return total;
  }
};

// It takes the place of a Census, and counts the tile's cells.
template <class Tile>
struct RunningCensus {
  const Tile& t;
  const bool is_first;

  __device__ __forceinline__ explicit RunningCensus(const Tile& t) : t(t), is_first(t.part->count == 0) {
#pragma unroll
    for (const Cell& cell : t.cells) t.part->count += cell.real;
  }
  template <class Kind>
  __device__ __forceinline__ Tally<Kind> start(int slot, int j) const {
    return {t.part->words[slot][j]};
  }
};

template <class Tile>
using CensusOf = std::conditional_t<std::is_pointer_v<decltype(Tile::part)>, RunningCensus<Tile>, Census<Tile>>;

// A tile with running totals holds values that have been rounded to T already, unless they were interpolated.
template <class Element, class Tile>
__device__ __forceinline__ float rounded_sum(const Tile& t, float sum) {
#ifndef KG_RESAMPLES
  if constexpr (std::is_pointer_v<decltype(t.part)> && std::is_same_v<Element, T>) return sum;
#endif
  return rounded<Element>(sum);
}
