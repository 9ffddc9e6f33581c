// The real matrix products of cuBLAS, with its checks of their arguments. Code that needs more of it does not build.
#pragma once

#include "kg_gemm.h"

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS = 0,
  CUBLAS_STATUS_NOT_INITIALIZED = 1,
  CUBLAS_STATUS_ALLOC_FAILED = 3,
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_ARCH_MISMATCH = 8,
  CUBLAS_STATUS_MAPPING_ERROR = 11,
  CUBLAS_STATUS_EXECUTION_FAILED = 13,
  CUBLAS_STATUS_INTERNAL_ERROR = 14,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
  CUBLAS_STATUS_LICENSE_ERROR = 16
};
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };
enum cublasPointerMode_t { CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE };
enum cublasMath_t { CUBLAS_DEFAULT_MATH, CUBLAS_TENSOR_OP_MATH, CUBLAS_PEDANTIC_MATH, CUBLAS_TF32_TENSOR_OP_MATH };
enum cublasGemmAlgo_t {
  CUBLAS_GEMM_DFALT = -1,
  CUBLAS_GEMM_DEFAULT = -1,
  CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99,
  CUBLAS_GEMM_DFALT_TENSOR_OP = 99
};
enum cublasComputeType_t {
  CUBLAS_COMPUTE_16F = 64,
  CUBLAS_COMPUTE_16F_PEDANTIC = 65,
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_32F_PEDANTIC = 69,
  CUBLAS_COMPUTE_64F = 70,
  CUBLAS_COMPUTE_64F_PEDANTIC = 71,
  CUBLAS_COMPUTE_32F_FAST_16F = 74,
  CUBLAS_COMPUTE_32F_FAST_16BF = 75,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77
};

struct cublasContext {
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};
using cublasHandle_t = cublasContext*;

#pragma GCC visibility push(hidden)

namespace kg_emu {

// The Ex functions take a cudaDataType in its place too.
struct ComputeType {
  cudaDataType sums;
  bool is_pedantic = false, is_fast = false;
  ComputeType(cudaDataType type) : sums(type) {}
  ComputeType(cublasComputeType_t type)
      : sums(type < CUBLAS_COMPUTE_32F                                           ? CUDA_R_16F
             : type == CUBLAS_COMPUTE_64F || type == CUBLAS_COMPUTE_64F_PEDANTIC ? CUDA_R_64F
                                                                                 : CUDA_R_32F),
        is_pedantic(type == CUBLAS_COMPUTE_32F_PEDANTIC),
        is_fast(type >= CUBLAS_COMPUTE_32F_FAST_16F) {}
};

// An operand as the caller gives it.
struct Operand {
  const void* data;
  cudaDataType type;
  long leading, batch_step = 0;
  bool is_list = false;

  Matrices as(cublasOperation_t operation) const {
    return {data, type, operation ? leading : 1, operation ? 1 : leading, batch_step, is_list};
  }
};

inline cublasStatus_t refuse_gemm(cublasStatus_t status, const char* cause) {
  snprintf(kg_emulated_refusal, kTextBytes, "cuBLAS was given %s", cause);
  return status;
}

inline cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                           const void* alpha, Operand a, Operand b, const void* beta, Operand c, int batches,
                           ComputeType compute, cublasGemmAlgo_t algorithm = CUBLAS_GEMM_DEFAULT) {
  constexpr cublasStatus_t kInvalid = CUBLAS_STATUS_INVALID_VALUE;
  if (!handle) return refuse_gemm(CUBLAS_STATUS_NOT_INITIALIZED, "no handle");
  if (m < 0 || n < 0 || k < 0 || batches < 0) return refuse_gemm(kInvalid, "a negative size");
  if (a.leading < max(1, op_a ? k : m)) return refuse_gemm(kInvalid, "an lda under the length of a column of A");
  if (b.leading < max(1, op_b ? n : k)) return refuse_gemm(kInvalid, "an ldb under the length of a column of B");
  if (c.leading < max(1, m)) return refuse_gemm(kInvalid, "an ldc under the length of a column of C");
  const bool in_float =
      compute.sums == CUDA_R_32F && a.type != CUDA_R_64F && (c.type == a.type || c.type == CUDA_R_32F);
  const bool alike = a.type == compute.sums && c.type == compute.sums && a.type != CUDA_R_16BF;
  if (a.type != b.type || !(in_float || alike))
    return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, "types that do not go together");
  // Each of these allows TF32, and some allow less. A product with a vector gains nothing from tensor cores.
  const bool may_narrow = compute.is_fast || algorithm == CUBLAS_GEMM_DEFAULT_TENSOR_OP ||
                          handle->math == CUBLAS_TENSOR_OP_MATH || handle->math == CUBLAS_TF32_TENSOR_OP_MATH;
  const bool is_pedantic = compute.is_pedantic || handle->math == CUBLAS_PEDANTIC_MATH;
  const bool in_tf32 = a.type == CUDA_R_32F && may_narrow && !is_pedantic && m > 1 && n > 1;
  Gemm{m, n, k, batches, a.as(op_a), b.as(op_b), c.as(CUBLAS_OP_N), alpha, beta, compute.sums, in_tf32}.run();
  return CUBLAS_STATUS_SUCCESS;
}

// A vector with a negative step is given by its last element.
template <class T>
Matrices vector_of(const T* data, cudaDataType type, long count, long step) {
  return {step < 0 ? data - (count - 1) * step : data, type, step, 0, 0, false};
}

template <class T, cudaDataType kType>
cublasStatus_t gemv(cublasHandle_t handle, cublasOperation_t op, int m, int n, const T* alpha, const T* a, int lda,
                    const T* x, int x_step, const T* beta, T* y, int y_step) {
  if (!handle) return refuse_gemm(CUBLAS_STATUS_NOT_INITIALIZED, "no handle");
  if (m < 0 || n < 0 || !x_step || !y_step || lda < max(1, m))
    return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "a negative size, a step of zero, or an lda under m");
  const long rows = op ? n : m, depth = op ? m : n;
  const Matrices in = vector_of(x, kType, depth, x_step), out = vector_of(y, kType, rows, y_step);
  if (depth) Gemm{rows, 1, depth, 1, Operand{a, kType, lda}.as(op), in, out, alpha, beta, kType, false}.run();
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace kg_emu

inline cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = new cublasContext, CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
  return handle ? (handle->math = math, CUBLAS_STATUS_SUCCESS) : CUBLAS_STATUS_NOT_INITIALIZED;
}
inline cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
  return handle ? (*math = handle->math, CUBLAS_STATUS_SUCCESS) : CUBLAS_STATUS_NOT_INITIALIZED;
}
inline const char* cublasGetStatusString(cublasStatus_t status) { return status ? kg_emulated_refusal : "success"; }

#define KG_HEAD cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k
#define KG_GEMM(...) return kg_emu::gemm(handle, op_a, op_b, m, n, k, __VA_ARGS__)

inline cublasStatus_t cublasGemmStridedBatchedEx(KG_HEAD, const void* alpha, const void* a, cudaDataType a_type,
                                                 int lda, long long a_step, const void* b, cudaDataType b_type, int ldb,
                                                 long long b_step, const void* beta, void* c, cudaDataType c_type,
                                                 int ldc, long long c_step, int batches, kg_emu::ComputeType compute,
                                                 cublasGemmAlgo_t algorithm) {
  KG_GEMM(alpha, {a, a_type, lda, a_step}, {b, b_type, ldb, b_step}, beta, {c, c_type, ldc, c_step}, batches, compute,
          algorithm);
}

inline cublasStatus_t cublasGemmBatchedEx(KG_HEAD, const void* alpha, const void* const a[], cudaDataType a_type,
                                          int lda, const void* const b[], cudaDataType b_type, int ldb,
                                          const void* beta, void* const c[], cudaDataType c_type, int ldc, int batches,
                                          kg_emu::ComputeType compute, cublasGemmAlgo_t algorithm) {
  KG_GEMM(alpha, {a, a_type, lda, 0, true}, {b, b_type, ldb, 0, true}, beta, {c, c_type, ldc, 0, true}, batches,
          compute, algorithm);
}

inline cublasStatus_t cublasGemmEx(KG_HEAD, const void* alpha, const void* a, cudaDataType a_type, int lda,
                                   const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                                   cudaDataType c_type, int ldc, kg_emu::ComputeType compute,
                                   cublasGemmAlgo_t algorithm) {
  KG_GEMM(alpha, {a, a_type, lda}, {b, b_type, ldb}, beta, {c, c_type, ldc}, 1, compute, algorithm);
}

inline cublasStatus_t cublasSgemmEx(KG_HEAD, const float* alpha, const void* a, cudaDataType a_type, int lda,
                                    const void* b, cudaDataType b_type, int ldb, const float* beta, void* c,
                                    cudaDataType c_type, int ldc) {
  KG_GEMM(alpha, {a, a_type, lda}, {b, b_type, ldb}, beta, {c, c_type, ldc}, 1, CUDA_R_32F);
}

#define KG_TYPED_GEMMS(name, T, type)                                                                                \
  inline cublasStatus_t name(KG_HEAD, const T* alpha, const T* a, int lda, const T* b, int ldb, const T* beta, T* c, \
                             int ldc) {                                                                              \
    KG_GEMM(alpha, {a, type, lda}, {b, type, ldb}, beta, {c, type, ldc}, 1, type);                                   \
  }                                                                                                                  \
  inline cublasStatus_t name##StridedBatched(KG_HEAD, const T* alpha, const T* a, int lda, long long a_step,         \
                                             const T* b, int ldb, long long b_step, const T* beta, T* c, int ldc,    \
                                             long long c_step, int batches) {                                        \
    KG_GEMM(alpha, {a, type, lda, a_step}, {b, type, ldb, b_step}, beta, {c, type, ldc, c_step}, batches, type);     \
  }                                                                                                                  \
  inline cublasStatus_t name##Batched(KG_HEAD, const T* alpha, const T* const a[], int lda, const T* const b[],      \
                                      int ldb, const T* beta, T* const c[], int ldc, int batches) {                  \
    KG_GEMM(alpha, {a, type, lda, 0, true}, {b, type, ldb, 0, true}, beta, {c, type, ldc, 0, true}, batches, type);  \
  }

KG_TYPED_GEMMS(cublasSgemm, float, CUDA_R_32F)
KG_TYPED_GEMMS(cublasDgemm, double, CUDA_R_64F)
KG_TYPED_GEMMS(cublasHgemm, __half, CUDA_R_16F)
#undef KG_TYPED_GEMMS
#undef KG_GEMM
#undef KG_HEAD

constexpr auto cublasSgemv = kg_emu::gemv<float, CUDA_R_32F>;
constexpr auto cublasDgemv = kg_emu::gemv<double, CUDA_R_64F>;
#define cublasCreate_v2 cublasCreate
#define cublasDestroy_v2 cublasDestroy
#define cublasSetStream_v2 cublasSetStream
#define cublasSgemm_v2 cublasSgemm
#define cublasDgemm_v2 cublasDgemm

#pragma GCC visibility pop
