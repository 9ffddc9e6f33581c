// Kernel launches: their limits, their shared memory, and the faults that end them. Blocks run in turn.
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <time.h>

#include <type_traits>

#include "kg_api.h"
#include "kg_regions.h"
#include "kg_threads.h"

// harness/build/journal.py reads these.
#define KG_REPORTED __attribute__((weak, visibility("default")))
extern "C" {
KG_REPORTED long kg_emulated_launches = 0;
KG_REPORTED long kg_emulated_nanoseconds = 0;                   // Of processor time, in kernels.
KG_REPORTED long kg_emulated_library_work = 0;                  // The FLOPs and the elements of cuBLAS's products.
KG_REPORTED char kg_emulated_kernels[16 << 10] = " ";           // The name of each kernel that has run, and a space.
KG_REPORTED char kg_emulated_fault[kg_emu::kTextBytes] = "";    // An illegal access.
KG_REPORTED char kg_emulated_refusal[kg_emu::kTextBytes] = "";  // Why the last launch that could not start did not.
}

#pragma GCC visibility push(hidden)

namespace kg_emu {

struct Config {
  dim3 grid, block;
  size_t shared_bytes;
  Config(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t = nullptr)
      : grid(grid), block(block), shared_bytes(shared_bytes) {}
};

inline char* dynamic_shared;
inline size_t dynamic_alignment = 16;
inline size_t static_bytes, most_static_bytes;  // Of this launch.
inline long block_serial, launch_serial;        // They number all blocks. The second is that of this launch's first.
inline const char* kernel_name;
inline sigjmp_buf launch_end;

template <size_t kAlignment>
inline const bool asks_alignment =
    (dynamic_alignment = kAlignment > dynamic_alignment ? kAlignment : dynamic_alignment);

// A declaration of dynamic shared memory becomes this reference, because the address differs from launch to launch.
template <class Pointer, size_t kAlignment = 16>
const Pointer& dynamic_view() {
  (void)asks_alignment<kAlignment>;
  return reinterpret_cast<const Pointer&>(dynamic_shared);
}

[[noreturn]] KG_RARE inline void refuse(const char* what, size_t asked, size_t most) {
  snprintf(kg_emulated_refusal, kTextBytes, "it has %zu %s, and the limit is %zu", asked, what, most);
  siglongjmp(launch_end, cudaErrorInvalidConfiguration);
}

inline void limit(const char* what, size_t asked, size_t most) {
  if (asked > most) refuse(what, asked, most);
}

// A declaration of a static shared array becomes one of these, and a call of `use`.
struct StaticShared : Region {
  long last_block = 0;
  StaticShared(size_t bytes, size_t alignment) : Region("a shared array", bytes, alignment < 16 ? 16 : alignment) {}

  bool use() { return last_block == block_serial || start_block(); }

  __attribute__((noinline)) bool start_block() {
    if (last_block < launch_serial) limit("bytes of static shared memory", static_bytes += bytes, most_static_bytes);
    last_block = block_serial;
    return memset(data, fresh_shared_byte(), bytes);
  }
};

KG_RARE inline void note_kernel(const char* name) {
  char word[kTextBytes];
  snprintf(word, sizeof word, " %s ", kernel_name = name);
  char* const names = kg_emulated_kernels;
  if (!strstr(names, word)) strncat(names, word + 1, sizeof kg_emulated_kernels - strlen(names) - 1);
}

// Every kernel starts with this, and passes on the arguments of its __launch_bounds__.
inline void enter(const char* name, int most_threads = kMaxThreads, int = 0, int = 0) {
  if (name != kernel_name) note_kernel(name);
  limit("threads in a block of a kernel with __launch_bounds__", thread_count, most_threads);
}

KG_RARE inline void on_fault(int, siginfo_t* fault, void*) {
  const char* const address = static_cast<char*>(fault->si_addr);
  strcpy(kg_emulated_fault, "accessed an address that is outside every tensor, or is not aligned");
  for (const Region* region = newest_region; region; region = region->older)
    if (region->is_near(address)) region->describe(kg_emulated_fault, "accessed", address);
  siglongjmp(launch_end, cudaErrorIllegalAddress);
}

KG_RARE inline void check_limits(const Config& config, size_t allowed_bytes) {
  const dim3 grid = config.grid, block = config.block;
  const size_t threads = size_t(block.x) * block.y * block.z;
  if (!threads || !grid.x || !grid.y || !grid.z) {
    strcpy(kg_emulated_refusal, "its grid or its block is empty");
    siglongjmp(launch_end, cudaErrorInvalidConfiguration);
  }
  limit("threads in a block", threads, kMaxThreads);
  limit("threads along z", block.z, 64);
  limit("blocks along x", grid.x, 0x7fffffff);
  limit("blocks along y or z", grid.y > grid.z ? grid.y : grid.z, 65535);
  limit("bytes of dynamic shared memory", config.shared_bytes, allowed_bytes ? allowed_bytes : kPlainSharedBytes);
  const size_t left = (allowed_bytes ? kMaxSharedBytes : kPlainSharedBytes) - config.shared_bytes;
  most_static_bytes = left < kPlainSharedBytes ? left : kPlainSharedBytes;
}

KG_RARE inline long processor_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

__attribute__((noinline)) inline void run_blocks(const Config& config) {
  const long began = processor_nanoseconds();
  gridDim = config.grid;
  blockDim = config.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned t = 0; t < thread_count; ++t)
    threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / (blockDim.x * blockDim.y)};
  static_bytes = 0;
  launch_serial = block_serial + 1;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        ++block_serial;
        memset(dynamic_shared, fresh_shared_byte(), config.shared_bytes);
        run_block();
      }
  kg_emulated_nanoseconds += processor_nanoseconds() - began;
}

// `kernel` is null where its address cannot be taken, as for a template whose arguments are deduced.
KG_RARE inline void run_grid(const Config& config, const void* kernel) {
  const size_t bytes = config.shared_bytes < kMaxSharedBytes ? config.shared_bytes : kMaxSharedBytes;
  const Region shared("the dynamic shared memory that its launch asked for", bytes, dynamic_alignment);
  dynamic_shared = shared.data;
  struct sigaction ours = {}, before;
  ours.sa_sigaction = on_fault;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGSEGV, &ours, &before);
  switch (sigsetjmp(launch_end, 0)) {
    case cudaSuccess:
      check_limits(config, allowed_shared_bytes(kernel));
      run_blocks(config);
      describe_damage(kg_emulated_fault);
      ++kg_emulated_launches;
      break;
    case cudaErrorInvalidConfiguration:
      last_error = cudaErrorInvalidConfiguration;
  }
  sigaction(SIGSEGV, &before, nullptr);
  // As on a GPU, a fault spoils every later launch too.
  if (*kg_emulated_fault) {
    fprintf(stderr, "an emulated kernel %s\n", kg_emulated_fault);
    last_error = cudaErrorIllegalAddress;
  }
}

struct AddressOf {
  template <class... Parameters>
  const void* operator()(void (*kernel)(Parameters...)) const {
    return reinterpret_cast<const void*>(kernel);
  }
};

// `name` applies its argument to the kernel, and `kernel` calls it.
template <class Name, class Kernel, class... Args>
void launch(const Config& config, Name name, Kernel kernel, Args... args) {
  auto call = [&] { kernel(args...); };
  body = [](void* closure) { (*static_cast<decltype(call)*>(closure))(); };
  body_closure = &call;
  if constexpr (std::is_invocable_v<Name, AddressOf>)
    run_grid(config, name(AddressOf()));
  else
    run_grid(config, nullptr);
}

}  // namespace kg_emu

#pragma GCC visibility pop
