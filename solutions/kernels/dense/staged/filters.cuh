// How the weights of gemm.cu get into a stage.
//
// With kPacks a first kernel lays them out, so that plain copies fill a stage. Weights in channels last can do without
// that launch: with kMapsFilters a tensor map brings them (see boxes.cuh), and rounds float32 on the way. Otherwise the
// loaders copy them, if they have 16 bits.
#pragma once

#include "kernels/dense/merged_weights.cuh"
#include "kernels/dense/staged/items.cuh"

namespace {

using Along = std::conditional_t<kRunsDown, H, W>;
using Beside = std::conditional_t<kRunsDown, W, H>;

// Such a launch starts while the kernel before it still runs, and lets the next one do the same. All its threads wait
// for that kernel before they touch memory.
constexpr bool kStartsEarly = kOverlapsLaunches && (kMapsSource || kMapsFilters);

// Depth runs over lines: a row of taps along the runs, in one chunk of channels. A product takes two.
constexpr int kLines = D::kTaps * Beside::kTaps * Rows::kChunks, kSteps = ceil_div(kLines, 2);
constexpr int kWeightVectors = kSteps * Along::kTaps * 2 * kColumns;
constexpr int kTapRows = 2 * kSteps / Rows::kChunks;

// The `j`th tap along the runs, in one row of a group of taps.
__device__ __forceinline__ Place tap_at(Place taps, int row, int j) {
  const int kd = tap_of<D>(taps.d, row / Beside::kTaps), beside = row % Beside::kTaps;
  return {kd, tap_of<H>(taps.h, kRunsDown ? j : beside), tap_of<W>(taps.w, kRunsDown ? beside : j)};
}

// Lays the weights out as the stages hold them: [group][column block][tap group][slab][step][tap][line][column].
// Adjacent threads take adjacent taps, as they lie in the weights.
__global__ void __launch_bounds__(128) pack_stages(const T* weight, Extent stride, uint4* packed, int vectors) {
  release_dependents();
  if (kStartsEarly) await_predecessor();
  unsigned rest = blockIdx.x * 128 + threadIdx.x;
  if (rest >= vectors) return;
  const auto peel = [&](unsigned size) {
    const int part = rest % size;
    rest /= size;
    return part;
  };
  const int j = peel(Along::kTaps), row = peel(kTapRows), tap_group = peel(kTapGroups), column = peel(kColumns);
  const int chunk = peel(Rows::kChunks), slab = peel(kSlabs), pass = rest;
  const int target = peel(kColumnBlocks) * kColumns + channel_of<kTargetLast ? kStore : 1>(column), group = rest;
  const auto [kd, kh, kw] = tap_at(Place::of_tap_group(tap_group), row, j);
  const bool exists =
      row < D::kTaps * Beside::kTaps && kd < D::kSize && kh < H::kSize && kw < W::kSize && target < kTargetChannels;
  const Extent tap =
      kScatters ? Extent{0, 0, D::kSize - 1 - kd, H::kSize - 1 - kh, W::kSize - 1 - kw} : Extent{0, 0, kd, kh, kw};

  Packed<T, kChunk> vector;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    vector.word[word] = depth_word<T>([&](int i) {
      const int source = (slab * Rows::kChunks + chunk) * kChunk + word * kChunk / 4 + i;
      const int64_t at = filter_offset(stride, group, source, target);
      const bool real = exists && are_joined(source, target);
      return real ? Packed<T, 1>::load(weight + at + offset_of(tap, stride)) : Packed<T, 1>{};
    });
  const int line = row * Rows::kChunks + chunk, stage = (pass * kTapGroups + tap_group) * kSlabs + slab;
  vector.store(reinterpret_cast<T*>(packed + stage * kWeightVectors +
                                    ((line / 2 * Along::kTaps + j) * 2 + line % 2) * kColumns + column));
}

// Hopper's first loader starts one bulk copy. Elsewhere the team copies, and arrives with its tile if that is copied
// too.
constexpr int kPackedArrivals = kHasWgmma ? 1 : Rows::kAsynchronous ? 0 : kTeamThreads;

__device__ __forceinline__ void copy_packed(const Ring& ring, const uint4* packed) {
  if constexpr (kHasWgmma) {
    ring.full().arrive_after_copy(ring.stage(), packed, kWeightVectors);
  } else {
#pragma unroll 8
    for (int index = Ring::team_thread(); index < kWeightVectors; index += kTeamThreads)
      copy_async(ring.stage() + index, packed + index);
    if (kPackedArrivals) ring.full().arrive_after_copies();
  }
}

// Unpacked, a stage holds [row of taps][tap][set of chunks][column][chunk of the set].
constexpr int kSetChunks = Rows::kChunks < 8 ? Rows::kChunks : 8, kSets = Rows::kChunks / kSetChunks;
static_assert(kPacks ||
                  ((sizeof(T) == 2 || kMapsFilters) && !kScatters && kMerge == 1 && kSourceChannels % kChunk == 0),
              "a vector must be ready to multiply as it lies");
static_assert(kPacks || (kSetChunks > 1 && kStageVectors % (8 * kSetChunks) == 0),
              "each stage starts a round of the swizzle");
constexpr bool kCopiesFilters = !kPacks && !kMapsFilters;
static_assert(!kCopiesFilters || (Rows::kAsynchronous && !kMapsSource), "the copies arrive with the tile's");

// The team's part.
__device__ __forceinline__ void copy_filters(uint4* stage, const uint4* weight, const Item& item, Place taps,
                                             int slab) {
  constexpr int kTapVectors = kSourceChannels / kChunk, kFilterVectors = D::kSize * H::kSize * W::kSize * kTapVectors;
  const int first = item.column_block * kColumns;
  const uint4* const block = weight + int64_t(item.group * kTargetChannels + first) * kFilterVectors;
#pragma unroll 3
  for (int turn = 0; turn < ceil_div(kWeightVectors, kTeamThreads); ++turn) {
    const unsigned index = turn * kTeamThreads + Ring::team_thread(), set = index / (kSetChunks * kColumns);
    const int column = channel_of<kTargetLast ? kStore : 1>(index / kSetChunks % kColumns);
    const int chunk = slab * Rows::kChunks + set % kSets * kSetChunks + index % kSetChunks;
    const Place tap = tap_at(taps, set / kSets / Along::kTaps, set / kSets % Along::kTaps);
    const bool real = tap.d < D::kSize && tap.h < H::kSize && tap.w < W::kSize && chunk < kTapVectors &&
                      first + column < kTargetChannels;
    const int offset = column * kFilterVectors + ((tap.d * H::kSize + tap.h) * W::kSize + tap.w) * kTapVectors + chunk;
    stream_or_clear(swizzled<kSetChunks>(shared_address(stage + index)), block + (real ? offset : 0), real,
                    index < kWeightVectors);
  }
}

// The columns of one product: two lines of the `j`th tap along the runs.
__device__ __forceinline__ auto filters_in(const uint4* stage, int step, int j) {
  if constexpr (kPacks) {
    return Operand<8, kColumns, (kSplits > 1)>{stage + (step * Along::kTaps + j) * 2 * kColumns};
  } else {
    const unsigned line = 2 * step, chunk = line % Rows::kChunks;
    const int set = (line / Rows::kChunks * Along::kTaps + j) * kSets + chunk / kSetChunks;
    return OperandSwizzled<kSetChunks, (kSplits > 1)>{stage + set * kColumns * kSetChunks + chunk % kSetChunks};
  }
}

}  // namespace
