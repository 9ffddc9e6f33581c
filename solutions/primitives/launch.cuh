// What every launcher takes, and how it starts kernels. `solutions/kernel.py` mirrors Extent, Tensor and Call.
#pragma once

#include "numeric.cuh"

struct Extent {
  int64_t n, c, d, h, w;
};

struct Tensor {
  Extent size, stride;
};

// What stays the same from call to call of one layer on one shape.
struct Call {
  Tensor in, out;
  int64_t multiprocessors;
};

// A launcher returns null, or the text of a CUDA error. nvcc would hide one that takes a type of its own file.
#define KG_LAUNCHER extern "C" __attribute__((visibility("default"))) const char*

inline const char* launch_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class Kernel>
void allow_shared(Kernel kernel, int bytes) {
  if (bytes > 48 << 10) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

// With kOverlap (sm_90 and later) the kernel starts while the one before it runs, and must call await_predecessor()
// before it reads anything which that one writes.
template <bool kOverlap, class Params>
void launch_dependent(void (*kernel)(Params), int blocks, int threads, int shared_bytes, cudaStream_t stream,
                      const Params& params) {
#ifndef KG_EMULATED
  if constexpr (kOverlap) {
    cudaLaunchAttribute attribute;
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes), stream, &attribute, 1};
    cudaLaunchKernelEx(&config, kernel, params);
    return;
  }
#endif
  kernel<<<blocks, threads, shared_bytes, stream>>>(params);
}

__device__ __forceinline__ void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Makes the compiler read memory again, where it would hoist a loop's reads into more registers than there are.
__device__ __forceinline__ void forget_memory() {
#ifndef KG_EMULATED
  asm volatile("" ::: "memory");
#endif
}
