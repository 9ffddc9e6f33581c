// Asynchronous copies from global to shared memory (sm_80 and later), with their host twins.
#pragma once

#include "numeric.cuh"

#ifndef KG_EMULATED

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ uint4* shared_vector(uint32_t address) {
  return static_cast<uint4*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ void copy_async(uint4* shared, const uint4* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// Copies 4, 8 or 16 bytes through L1, or writes zeros.
template <int kBytes>
__device__ __forceinline__ void copy_or_clear(void* shared, const void* global, bool copy) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)), "l"(global), "n"(kBytes),
               "r"(copy ? kBytes : 0)
               : "memory");
}

// As copy_or_clear of 4 bytes, in one instruction.
__device__ __forceinline__ void copy_word_or_clear(void* shared, const void* global, bool copy) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(int(copy))
               : "memory");
}

// As copy_or_clear of 16 bytes, if it is `wanted`. They go past L1, whose room would limit what can be under way.
__device__ __forceinline__ void stream_or_clear(void* shared, const void* global, bool copy, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(copy ? 16 : 0), "r"(int(wanted))
               : "memory");
}

// Behind a branch, the compiler would put off the work that leads to the store.
__device__ __forceinline__ void store_shared_if(bool wanted, uint4* to, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.v4.b32 [%0], {%2,%3,%4,%5}; }" ::"r"(shared_address(to)),
      "r"(int(wanted)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a batch of copies.
__device__ __forceinline__ void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than kPending batches are under way.
template <int kPending>
__device__ __forceinline__ void await_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

namespace twin {

// A copy spoils its target at once and lands only when awaited, so that a read on either side of it shows.
struct PendingCopies {
  struct Copy {
    void* to;
    const void* from;
    int bytes, batch;
  };
  Copy copies[512];
  int count, batch;

  void start(void* to, const void* from, int bytes, int times = 1) {
    assert(count < 512 && (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes == 0);
    memset(to, 0xff, bytes * times);
    copies[count++] = {to, from, bytes * times, batch};
  }

  void land(int pending) {
    int done = 0;
    for (; done < count && copies[done].batch < batch - pending; ++done) {
      const Copy& copy = copies[done];
      copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    }
    count = std::copy(copies + done, copies + count, copies) - copies;
  }
};
static PendingCopies pending[kg_emu::kMaxThreads];

}  // namespace twin

inline uint32_t shared_address(const void* pointer) { return (const char*)pointer - kg_emu::dynamic_shared; }

inline uint4* shared_vector(uint32_t address) { return reinterpret_cast<uint4*>(kg_emu::dynamic_shared + address); }

static void copy_async(uint4* shared, const uint4* global) { twin::pending[kg_emu::running].start(shared, global, 16); }

template <int kBytes>
static void copy_or_clear(void* shared, const void* global, bool copy) {
  twin::pending[kg_emu::running].start(shared, copy ? global : nullptr, kBytes);
}

static void copy_word_or_clear(void* shared, const void* global, bool copy) { copy_or_clear<4>(shared, global, copy); }

static void stream_or_clear(void* shared, const void* global, bool copy, bool wanted) {
  if (wanted) copy_or_clear<16>(shared, global, copy);
}

static void store_shared_if(bool wanted, uint4* to, const uint32_t (&words)[4]) {
  if (wanted) *to = make_uint4(words[0], words[1], words[2], words[3]);
}

static void end_copies() { ++twin::pending[kg_emu::running].batch; }

static void await_copies() { end_copies(), twin::pending[kg_emu::running].land(0); }

template <int kPending>
static void await_batches() {
  twin::pending[kg_emu::running].land(kPending);
}

#endif

template <int kPending>
__device__ __forceinline__ void end_batch() {
  end_copies(), await_batches<kPending>();
}
