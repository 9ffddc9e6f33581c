// What every launcher takes, and how it starts kernels. Each build checks the structs against runtime/structs.py.
#pragma once

#include <pthread.h>

#include <cstddef>

#include "numeric.cuh"

struct Extent {
  int64_t n, c, d, h, w;
};

struct Tensor {
  Extent size, stride;
};

// What stays the same from call to call of one layer on one shape.
struct Call {
  Tensor source, target;
  int64_t multiprocessors;
};

// What changes from call to call. A tensor that a pass does not use is null.
struct Operands {
  T *source, *target, *weight, *bias, *scale, *weight_gradient, *bias_gradient, *source_gradient;
  void* choices;
  int64_t* indices;
  void* scratch;
};

// A launcher takes a Call, its own settings, Operands and a stream. It returns null, or the text of a CUDA error. nvcc
// would hide one that takes a type of its own file.
#define KG_LAUNCHER extern "C" __attribute__((visibility("default"))) const char*

// Asking for shared memory costs the host microseconds, so this asks only for more than the kernel has had. The limit
// belongs to the function on one device, and all threads share it. <map> and <mutex> would add a quarter to each build.
template <auto kKernel>
void allow_shared(int bytes) {
  if (bytes <= 48 << 10) return;
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static int allowed[128];  // torch names a device by a signed byte.
  int device = 0;
  cudaGetDevice(&device);
  pthread_mutex_lock(&mutex);
  if (bytes > allowed[device] &&
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) == cudaSuccess)
    allowed[device] = bytes;
  pthread_mutex_unlock(&mutex);
}

// Every kernel starts here. With kOverlap (sm_90 and later) it starts while the one before it runs, and must call
// await_predecessor() before it reads anything which that one writes. kCluster adjacent blocks form a cluster.
template <auto kKernel, bool kOverlap = false, int kCluster = 1, class... Arguments>
void start(int blocks, int threads, int shared_bytes, cudaStream_t stream, const Arguments&... arguments) {
#ifdef KG_DRY_RUN
  dry_run::note(kKernel, {blocks, threads, shared_bytes, kOverlap}, arguments...);
#else
  allow_shared<kKernel>(shared_bytes);
#ifndef KG_EMULATED
  if constexpr (kOverlap || kCluster > 1) {
    cudaLaunchAttribute attributes[2];
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = kOverlap;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {kCluster, 1, 1};
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes),
                                    stream,       attributes,    kCluster > 1 ? 2 : 1};
    cudaLaunchKernelEx(&config, kKernel, arguments...);
    return;
  }
#endif
  kKernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
#endif
}

inline const char* launch_error() {
#ifdef KG_DRY_RUN
  return dry_run::notes();
#else
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
#endif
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

// Hides a value from the compiler, which would keep what follows from it in registers.
__device__ __forceinline__ int forget_value(int value) {
#ifndef KG_EMULATED
  asm volatile("" : "+r"(value));
#endif
  return value;
}
