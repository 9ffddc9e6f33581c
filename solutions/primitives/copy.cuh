// Asynchronous copies from global to shared memory (sm_80 and later), with their host twins.
#pragma once

#include "numeric.cuh"

#ifndef KG_EMULATED

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ void copy_async(uint4* shared, const uint4* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

namespace twin {
// A copy spoils its target at once and lands only when awaited, so that a read on either side of it shows.
struct PendingCopies {
  uint4* to[1024];
  const uint4* from[1024];
  int count;
};
static PendingCopies pending[kg_emu::kMaxThreads];
}  // namespace twin

inline uint32_t shared_address(const void* pointer) { return (const char*)pointer - kg_emu::dynamic_shared; }

static void copy_async(uint4* shared, const uint4* global) {
  twin::PendingCopies& mine = twin::pending[kg_emu::running];
  assert(mine.count < 1024);
  *shared = make_uint4(~0u, ~0u, ~0u, ~0u);
  mine.to[mine.count] = shared;
  mine.from[mine.count++] = global;
}

static void await_copies() {
  twin::PendingCopies& mine = twin::pending[kg_emu::running];
  for (int i = 0; i < mine.count; ++i) *mine.to[i] = *mine.from[i];
  mine.count = 0;
}

#endif
