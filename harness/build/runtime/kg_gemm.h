// The one matrix product behind the emulated cuBLAS. Matrices are column-major.
#pragma once

#include "kg_half.h"
#include "kg_runtime.h"

enum cudaDataType_t { CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_R_16BF = 14 };
using cudaDataType = cudaDataType_t;

#pragma GCC visibility push(hidden)

namespace kg_emu {

inline double load(const void* data, cudaDataType type, long at) {
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[at];
  if (type == CUDA_R_64F) return static_cast<const double*>(data)[at];
  const uint16_t bits = static_cast<const uint16_t*>(data)[at];
  return type == CUDA_R_16F ? Binary16::decode(bits) : Brain16::decode(bits);
}

inline void store(const void* data, cudaDataType type, long at, double value) {
  if (type == CUDA_R_32F)
    ((float*)data)[at] = value;
  else if (type == CUDA_R_64F)
    ((double*)data)[at] = value;
  else
    ((uint16_t*)data)[at] = type == CUDA_R_16F ? Binary16::encode(value) : Brain16::encode(value);
}

// cuBLAS rounds to the nearest even.
inline float as_tf32(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? value : __uint_as_float((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
}

// A batch of matrices. They lie `batch_step` elements apart, unless `data` is a list of their addresses.
struct Matrices {
  const void* data;
  cudaDataType type;
  long row_step, column_step, batch_step;
  bool is_list;

  const void* base(long batch) const { return is_list ? static_cast<const void* const*>(data)[batch] : data; }
  long at(long batch, long row, long column) const {
    return batch * batch_step + row * row_step + column * column_step;
  }
  double operator()(long batch, long row, long column) const { return load(base(batch), type, at(batch, row, column)); }
};

// C = alpha A B + beta C. As in BLAS, an operand whose factor is zero is not read.
struct Gemm {
  long m, n, k, batches;
  Matrices a, b, c;
  const void *alpha, *beta;
  cudaDataType sums;  // The type of the factors too.
  bool in_tf32;

  static constexpr int kMmaDepth = 16;  // A tensor core rounds a sum in halves after this many products.

  double product(long batch, long row, long column) const {
    double sum = 0;
    for (long i = 0; i < k; ++i) {
      const double x = a(batch, row, i), y = b(batch, i, column);
      sum += in_tf32 ? double(as_tf32(x)) * as_tf32(y) : x * y;
      if (sums == CUDA_R_16F && (i + 1) % kMmaDepth == 0) sum = float(__half(sum));
    }
    return sum;
  }

  void compute() const {
    const double scale = load(alpha, sums, 0), kept = load(beta, sums, 0);
    for (long batch = 0; batch < batches; ++batch)
      for (long column = 0; column < n; ++column)
        for (long row = 0; row < m; ++row) {
          const double sum = scale ? scale * product(batch, row, column) : 0;
          store(c.base(batch), c.type, c.at(batch, row, column), kept ? sum + kept * c(batch, row, column) : sum);
        }
  }

  // It is a launch, so that a stray access is reported as a kernel's is. Its work is a library's.
  __attribute__((noinline)) void run() const {
    const long own_nanoseconds = kg_emulated_nanoseconds;
    launch(Config(1, 1), nullptr, [this] { compute(); });
    kg_emulated_nanoseconds = own_nanoseconds;
    kg_emulated_library_work += batches * (2 * m * n * k + m * k + k * n + m * n);
  }
};

}  // namespace kg_emu

#pragma GCC visibility pop
