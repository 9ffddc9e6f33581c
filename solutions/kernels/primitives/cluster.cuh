// A sum over the blocks of a cluster (sm_90), with a host twin.
//
// The first kWarps warps of each block call `sum_over_cluster` once, and all other threads call `attend_sum`. Each
// warp's values are added in the order of the blocks, and only one block gets the result. There the call returns true.
// `room` is shared memory that the block no longer needs. It holds the values of kWarps warps, rounded up to kBlocks.
#pragma once

#include "copy.cuh"

#ifndef KG_EMULATED

template <int kBlocks>
__device__ __forceinline__ void meet_cluster() {
  if constexpr (kBlocks > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int kBlocks, int kWarps, int kCount>
__device__ __forceinline__ bool sum_over_cluster(float (&values)[kCount], uint4* room) {
  const unsigned warp = threadIdx.x / 32, rank = blockIdx.x % kBlocks;
  constexpr int kPitch = kCount / 4 * 32;
  const float4* const own = reinterpret_cast<float4*>(room) + (warp - warp % kBlocks) * kPitch + threadIdx.x % 32;
  meet_cluster<kBlocks>();
  uint32_t to;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(to)
      : "r"(shared_address(own + rank * kPitch)), "r"(warp % kBlocks));
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to + 128 * i), "f"(values[i]),
                 "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3])
                 : "memory");
  meet_cluster<kBlocks>();
  if (warp % kBlocks != rank) return false;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    float4 sum = own[8 * i];
#pragma unroll
    for (int block = 1; block < kBlocks; ++block) {
      const float4 part = own[block * kPitch + 8 * i];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    values[i] = sum.x, values[i + 1] = sum.y, values[i + 2] = sum.z, values[i + 3] = sum.w;
  }
  return true;
}

template <int kBlocks>
__device__ __forceinline__ void attend_sum() {
  meet_cluster<kBlocks>(), meet_cluster<kBlocks>();
}

#else

// Blocks run in turn, so the last one gets all the results.
template <int kBlocks, int kWarps, int kCount>
bool sum_over_cluster(float (&values)[kCount], uint4*) {
  static float sums[32 * kWarps][kCount];
  for (int i = 0; i < kCount; ++i)
    values[i] = sums[threadIdx.x][i] = blockIdx.x % kBlocks ? sums[threadIdx.x][i] + values[i] : values[i];
  return blockIdx.x % kBlocks == kBlocks - 1;
}

template <int kBlocks>
void attend_sum() {}

#endif
