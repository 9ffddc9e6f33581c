// Stand-ins for the streams, guards and checks of a CUDA build of PyTorch.
#pragma once

#include <c10/util/Exception.h>

#include "kg_atomics.h"
#include "kg_half.h"
#include "kg_runtime.h"

#define C10_CUDA_CHECK(call)                                                            \
  do {                                                                                  \
    const cudaError_t kg_error = (call);                                                \
    TORCH_CHECK(kg_error == cudaSuccess, "CUDA error: ", cudaGetErrorString(kg_error)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define gpuAtomicAdd atomicAdd

// The inline namespace keeps these apart from the real symbols, which a CUDA build of PyTorch has loaded.
namespace c10::cuda {
inline namespace emulated {

struct CUDAStream {
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
  void synchronize() const {}
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline int current_device() { return 0; }

struct CUDAGuard {
  template <class... Device>
  explicit CUDAGuard(const Device&...) {}
};
using OptionalCUDAGuard = CUDAGuard;

inline cudaDeviceProp* getCurrentDeviceProperties() {
  static cudaDeviceProp properties;
  return &properties;
}

}  // namespace emulated
}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
}
