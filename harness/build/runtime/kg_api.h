// The part of the CUDA runtime API that launchers use. Device memory is host memory, and every call is synchronous.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "kg_regions.h"

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorIllegalAddress = 700
};
enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
// An attribute is its own value.
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 4,
  cudaDevAttrWarpSize = 32,
  cudaDevAttrMaxThreadsPerBlock = 1024,
  cudaDevAttrMaxSharedMemoryPerBlock = 48 << 10,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 227 << 10
};
using cudaStream_t = struct CUstream_st*;

struct cudaDeviceProp {
  int major = 8, minor = 0;
  int multiProcessorCount = cudaDevAttrMultiProcessorCount;
  int warpSize = cudaDevAttrWarpSize;
  int maxThreadsPerBlock = cudaDevAttrMaxThreadsPerBlock;
  int maxThreadsPerMultiProcessor = 2048;
  int maxGridSize[3] = {0x7fffffff, 65535, 65535};
  size_t sharedMemPerBlock = cudaDevAttrMaxSharedMemoryPerBlock;
  size_t sharedMemPerBlockOptin = cudaDevAttrMaxSharedMemoryPerBlockOptin;
};

// Each extension keeps its own state. A hidden type would also hide every launcher that takes it.
#pragma GCC visibility push(hidden)

namespace kg_emu {
constexpr size_t kMaxSharedBytes = cudaDevAttrMaxSharedMemoryPerBlockOptin;
constexpr size_t kPlainSharedBytes = cudaDevAttrMaxSharedMemoryPerBlock;  // For a kernel that has not asked for more.
inline cudaError_t last_error = cudaSuccess;

// What cudaFuncSetAttribute has allowed each kernel.
struct Allowance {
  const void* kernel;
  size_t bytes;
  Allowance* older;
};
inline Allowance* newest_allowance;

// Returns 0 for a kernel that has not asked. One whose address is not known gets the most that any has.
inline size_t allowed_shared_bytes(const void* kernel) {
  size_t most = 0;
  for (const Allowance* each = newest_allowance; each; each = each->older) {
    if (each->kernel == kernel) return each->bytes;
    if (!kernel && each->bytes > most) most = each->bytes;
  }
  return most;
}
}  // namespace kg_emu

inline cudaError_t cudaPeekAtLastError() { return kg_emu::last_error; }
inline cudaError_t cudaGetLastError() {
  const cudaError_t error = kg_emu::last_error;
  kg_emu::last_error = cudaSuccess;
  return error;
}
inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  return error == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) { return *properties = {}, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) { return *value = name, cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > kg_emu::kMaxSharedBytes) return kg_emu::last_error = cudaErrorInvalidValue;
  kg_emu::newest_allowance = new kg_emu::Allowance{(const void*)kernel, size_t(value), kg_emu::newest_allowance};
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return *blocks = 1, cudaSuccess;
}

template <class T>
cudaError_t cudaMalloc(T** pointer, size_t bytes) {
  *pointer = reinterpret_cast<T*>((new kg_emu::Region("a buffer from cudaMalloc", bytes))->data);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}
inline cudaError_t cudaFree(void* pointer) { return delete kg_emu::region_at(pointer), cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = nullptr) {
  return memset(to, byte, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = nullptr) {
  return memmove(to, from, bytes), cudaSuccess;
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(T& symbol, const void* from, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t = nullptr) {
  return cudaMemcpyAsync((char*)&symbol + offset, from, bytes, kind);
}
#define cudaMemset cudaMemsetAsync
#define cudaMemcpy cudaMemcpyAsync
#define cudaMemcpyToSymbol cudaMemcpyToSymbolAsync

#pragma GCC visibility pop
