// A launcher for a kernel that someone else has loaded, as Inductor does Triton's. driver.py fills its structs.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>

namespace kernelgauge {

struct Loaded {
  void* function;
  int64_t grid[3], threads, shared_bytes, parameters;
};

// CUDA's driver comes by the addresses of its functions, so that this builds without CUDA.
struct Driver {
  void* context;
  int (*set_context)(void*);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, const void*, const void**,
                void**);
  int (*describe)(int, const char**);
};

// Each parameter starts a word of its own. A thread that has not used CUDA yet has no context.
inline const char* launch_loaded(const void* loaded, const void* functions, const void* words, const void* stream) {
  const auto& [function, grid, threads, shared_bytes, count] = *static_cast<const Loaded*>(loaded);
  const Driver& driver = *static_cast<const Driver*>(functions);
  if (!grid[0] || !grid[1] || !grid[2]) return nullptr;
  c10::SmallVector<const void*, 32> places;
  for (int64_t i = 0; i < count; ++i) places.push_back(static_cast<const int64_t*>(words) + i);
  int error = driver.set_context(driver.context);
  if (!error)
    error = driver.launch(function, grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes, stream, places.data(), {});
  const char* text = nullptr;
  return error && driver.describe(error, &text) ? "an error that the driver does not know" : text;
}

}  // namespace kernelgauge
