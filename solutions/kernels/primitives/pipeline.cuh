// Barriers in shared memory (sm_80 and later), and Hopper's bulk copy and trade of registers, with host twins.
#pragma once

#include "copy.cuh"
#include "pass.cuh"

#ifndef KG_EMULATED

// A warp that sums by the definition can keep the others waiting for a long time.
#ifdef KG_MENDS
#define KG_MOST_TRIES "0x10000000"
#else
#define KG_MOST_TRIES "0x400000"
#endif

// A phase ends when `count` arrivals have come. Phases are told apart by their parity, from 0.
struct alignas(16) Barrier {
  uint64_t state;

  __device__ __forceinline__ void reset(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once this thread's asynchronous copies have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Starts a copy, and arrives once it has landed.
  __device__ __forceinline__ void arrive_after_copy(uint4* to, const uint4* from, int vectors) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(
            shared_address(this)),
        "r"(shared_address(to)), "l"(from), "r"(16 * vectors)
        : "memory");
  }
  // Arrives once the tensor maps' copies that name this barrier have brought so many vectors.
  __device__ __forceinline__ void arrive_expecting(int vectors) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(16 * vectors)
                 : "memory");
  }
  // Traps after millions of tries, where a fault would otherwise hang the GPU.
  __device__ __forceinline__ void await(uint32_t parity) {
    // Before Hopper no instruction suspends a warp here, and one that only spun would take the others' turns.
    if constexpr (!kHasWgmma) {
      asm volatile(
          "{ .reg .pred done, more; .reg .u32 tries; mov.u32 tries, 0;"
          "AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @done bra END; nanosleep.u32 32;"
          "add.u32 tries, tries, 1; setp.lt.u32 more, tries, 0x10000000; @more bra AGAIN; trap;"
          "END: }" ::"r"(shared_address(this)),
          "r"(parity)
          : "memory");
      return;
    }
    asm volatile(
        "{ .reg .pred done, more; .reg .u32 tries; mov.u32 tries, 0;"
        "AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @done bra END;"
        "add.u32 tries, tries, 1; setp.lt.u32 more, tries, " KG_MOST_TRIES
        "; @more bra AGAIN; trap;"
        "END: }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Starts a bulk copy out of shared memory. Its writers must have called WarpgroupProduct::publish().
__device__ __forceinline__ void start_store(void* global, const void* shared, int vectors) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(global),
               "r"(shared_address(shared)), "r"(16 * vectors)
               : "memory");
}

// Waits until this thread's bulk copies have read their shared memory.
__device__ __forceinline__ void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// As __syncthreads_or, for warps that come to it on different paths.
__device__ __forceinline__ bool any_in_block(bool own) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(int(own))
               : "memory");
  return any;
}

// Every warpgroup of a block that started with 128 registers a thread must call it, for 512 in all. Other GPUs
// cannot trade.
template <int kRegisters>
__device__ __forceinline__ void keep_registers() {
  if constexpr (!kHasWgmma)
    return;
  else if constexpr (kRegisters < 128)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  else if constexpr (kRegisters > 128)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#else

struct alignas(16) Barrier {
  unsigned parity, count, arrived;

  void reset(int arrivals) { parity = arrived = 0, count = arrivals; }
  void arrive() {
    if (++arrived == count) arrived = 0, parity ^= 1;
  }
  void arrive_after_copies() {
    await_copies();
    arrive();
  }
  void arrive_after_copy(uint4* to, const uint4* from, int vectors) {
    std::copy(from, from + vectors, to);
    arrive();
  }
  void arrive_expecting(int) { arrive(); }
  void await(uint32_t phase) { kg_emu::watch(&parity, phase); }
};

static void start_store(void* global, const void* shared, int vectors) {
  twin::pending[kg_emu::running].start(global, shared, 16, vectors);
}

static void await_stores() { await_copies(); }

static bool any_in_block(bool own) { return __syncthreads_or(own); }

template <int kRegisters>
void keep_registers() {}

#endif

// Hides how an address into global memory was made. The compiler would add its parts again for each offset from it.
template <class Element>
__device__ __forceinline__ const Element* forget_origin(const Element* address) {
#ifndef KG_EMULATED
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}
