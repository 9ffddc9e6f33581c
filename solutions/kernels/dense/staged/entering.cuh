// A prologue that runs on a tile of gemm.cu where a tensor map has put it.
//
// Loads from global memory would wait behind all the tiles that are under way. So the prologue's operands come with the
// tile, into a stash behind it.
#pragma once

#include "kernels/dense/staged/items.cuh"

// Whether any real cell meets padding, and the planes of a tile that have operands of their own.
using plan::kPads, plan::kStashPlanes;
// The vectors that all the operands take for one chunk of channels.
using plan::kStashVectors;

namespace {

constexpr int kStashed = kStashPlanes * Rows::kChunks;

// One warp starts the copies.
__device__ __forceinline__ void fill_stash(const Points& points, const Visitor& visitor, uint4* tile) {
#pragma unroll 1
  for (unsigned index = threadIdx.x % 32; index < kStashed; index += 32) {
    uint32_t unused[4] = {};
    points.enter(visitor, index / Rows::kChunks, true, true, index % Rows::kChunks, unused,
                 Stash<kStashed, true>{tile + Rows::kSize + index});
  }
}

// One thread's share of a prologue in place. It takes every kCrew-th vector of each set of chunks.
template <int kCrew>
class Entrant {
  static constexpr int kTurns = ceil_div(Rows::kChunkPitch, kCrew);
  static_assert(kTurns <= 32 && kCrew % Rows::kAcross == 0);
  const unsigned thread = Ring::team_thread() - 32;
  uint32_t inside = ~0u;  // A bit for each turn. What lies outside has landed as zero, and stays so.

  __device__ __forceinline__ Place place_at(int turn) const {
    const unsigned index = (turn * kCrew + thread) / Rows::kAcross, part = quotient<Rows::kSubPitch>(index);
    const unsigned rest = index - part * Rows::kSubPitch, line = quotient<Rows::kRowPitch>(rest);
    const unsigned plane = quotient<Rows::kRows>(line);
    return {int(plane), int(line - plane * Rows::kRows),
            int((rest - line * Rows::kRowPitch) * Rows::kInterleave + part)};
  }

 public:
  // Takes the first point of the tiles that follow.
  __device__ __forceinline__ void move_to(const Image& image, Place corner) {
    if constexpr (!kPads) return;
    inside = 0;
#pragma unroll 4
    for (int turn = 0; turn < kTurns; ++turn) {
      const Place own = place_at(turn);
      const Reach reach{own.d * Rows::kStepD, own.h * Rows::kStepH, own.w * Rows::kStepW};
      inside |= uint32_t(image.holds({corner.d, corner.h, corner.w}, reach)) << turn;
    }
  }

  __device__ __forceinline__ void enter(const Points& points, const Visitor& visitor, uint4* tile) const {
    const uint4* const stash = tile + Rows::kSize;
#pragma unroll 1
    for (int set = 0; set < Rows::kChunks / Rows::kAcross; ++set, tile += Rows::kChunkPitch) {
      const auto exists = [&](int turn) {
        return (turn + 1) * kCrew <= Rows::kChunkPitch || turn * kCrew + thread < Rows::kChunkPitch;
      };
      // The swizzle repeats after two turns.
      uint4* const firsts[]{Points::find(tile, thread), Points::find(tile, kCrew + thread)};
      const auto vector = [&](int turn) { return firsts[turn % 2] + turn / 2 * 2 * kCrew; };
      uint4 operands[kStashVectors + !kStashVectors], next = exists(0) ? *vector(0) : uint4{};
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        uint32_t words[4] = {next.x, next.y, next.z, next.w};
        if (turn + 1 < kTurns && exists(turn + 1)) next = *vector(turn + 1);
        const int plane = kStashPlanes > 1 ? min(place_at(turn).d, kStashPlanes - 1) : 0;
        const int chunk = set * Rows::kAcross + thread % Rows::kAcross;
#pragma unroll
        for (int i = 0; i < (turn == 0 || kStashPlanes > 1 ? kStashVectors : 0); ++i)
          operands[i] = stash[i * kStashed + plane * Rows::kChunks + chunk];
        points.enter(visitor, plane, true, true, chunk, words, Stash<1, false>{operands});
        store_shared_if(exists(turn) && inside >> turn & 1, vector(turn), words);
      }
    }
  }
};

}  // namespace
