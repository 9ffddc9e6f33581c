// The handle of cuBLAS that a CUDA build of PyTorch keeps.
#pragma once

#include <ATen/Context.h>

#include "kg_cublas.h"
#include "kg_torch.h"

#define TORCH_CUDABLAS_CHECK(call)                                                                     \
  do {                                                                                                 \
    const cublasStatus_t kg_status = (call);                                                           \
    TORCH_CHECK(kg_status == CUBLAS_STATUS_SUCCESS, "CUDA error: ", cublasGetStatusString(kg_status)); \
  } while (0)

namespace c10::cuda {
inline namespace emulated {

// PyTorch sets the handle's mode anew whenever it hands it out.
inline cublasHandle_t getCurrentCUDABlasHandle() {
  static cublasContext context;
  const auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  context.math = precision == at::Float32Precision::TF32 ? CUBLAS_TF32_TENSOR_OP_MATH : CUBLAS_DEFAULT_MATH;
  return &context;
}

}  // namespace emulated
}  // namespace c10::cuda
