// Hopper's tensor maps, by which one thread copies a box of a tensor into shared memory, with a host twin.
#pragma once

#if !defined(KG_EMULATED) && !defined(KG_DRY_RUN)
#include <cuda.h>
#endif

#include "pipeline.cuh"
#include "warpgroup.cuh"

// A box takes `count` elements along an axis, `step` apart. The first axis is dense.
struct MapAxis {
  int64_t size, stride;
  int count, step = 1;
};

// A box lies densely in shared memory, and is swizzled by its first axis, which has 2, 4 or 8 vectors. What lies
// outside the tensor becomes zero. A kernel must take this as a `__grid_constant__`.
class alignas(64) TensorMap {
  static constexpr int kAxes = 5;
  // The twin and a dry run keep these. The driver writes its own 128 bytes over them.
  const T* data;
  uint64_t strides[kAxes];
  uint32_t sizes[kAxes], spans[kAxes], steps[kAxes];
  bool rounds;

 public:
  // Returns false if the driver refuses. With `as_factor`, a float32 lands as `round_to_tf32` would make it.
  bool describe(const T* tensor, const MapAxis (&axes)[kAxes], bool as_factor) {
    data = tensor, rounds = as_factor && sizeof(T) == 4;
    for (int i = 0; i < kAxes; ++i) {
      sizes[i] = axes[i].size, strides[i] = axes[i].size > 1 ? axes[i].stride * sizeof(T) : 16;
      spans[i] = axes[i].count * axes[i].step, steps[i] = axes[i].step;
    }
    return encode();
  }

#ifndef KG_EMULATED
  __device__ __forceinline__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Starts a copy, whose bytes `barrier` must be told to expect.
  template <int kWidth>
  __device__ __forceinline__ void copy(uint4* to, Barrier& barrier, const int (&at)[kAxes]) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(to)),
        "l"(this), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
        : "memory");
  }
#else
  void prefetch() const {}

  template <int kWidth>
  __attribute__((noinline)) void copy(uint4* to, Barrier&, const int (&at)[kAxes]) const {
    assert(spans[0] * sizeof(T) == 16 * kWidth && shared_address(to) % (128 * kWidth) == 0);
    constexpr int kVector = 16 / sizeof(T);
    int elements = 1;
    for (int i = 0; i < kAxes; ++i) elements *= spans[i] / steps[i];
    for (int index = 0; index < elements; ++index) {
      int64_t offset = 0;
      bool inside = true;
      for (int i = 0, rest = index; i < kAxes; rest /= spans[i] / steps[i], ++i) {
        const int place = at[i] + rest % (spans[i] / steps[i]) * steps[i];
        inside &= within(place, sizes[i]), offset += place * int64_t(strides[i] / sizeof(T));
      }
      T* const vector = reinterpret_cast<T*>(swizzled<kWidth>(shared_address(to + index / kVector)));
      T& landed = vector[index % kVector] = inside ? data[offset] : narrow<T>(0.f);
      if constexpr (sizeof(T) == 4)
        if (rounds) landed = narrow<T>(__uint_as_float(round_to_tf32(__float_as_uint(widen(landed)))));
    }
  }
#endif

 private:
#if defined(KG_EMULATED) || defined(KG_DRY_RUN)
  // Checks what the driver would.
  bool encode() const {
    bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0;
    for (int i = 0; i < kAxes; ++i) valid &= spans[i] <= 256 && steps[i] <= 8 && (!i || strides[i] % 16 == 0);
    return valid;
  }
#else
  bool encode() {
    static const auto driver = [] {
      void* found = nullptr;
#if CUDART_VERSION >= 12050
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
      cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
    }();
    static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
    int device = 0;
    cudaGetDevice(&device), cudaSetDevice(device);  // The driver needs a context, which a new thread lacks.
    const TensorMap given = *this;
    const uint64_t extents[kAxes] = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
    const int row = spans[0] * sizeof(T);
    const auto swizzle = row == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : row == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : CU_TENSOR_MAP_SWIZZLE_32B;
    const auto type = rounds           ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                      : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                       : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    return driver && driver(reinterpret_cast<CUtensorMap*>(this), type, kAxes, const_cast<T*>(given.data), extents,
                            given.strides + 1, given.spans, given.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  }
#endif
};
