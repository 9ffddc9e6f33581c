// Declares what nvcc gives a unit's host code, for a half that the host's compiler builds alone. A use of anything
// else of nvcc's does not compile, and the unit is then built whole.
#include <assert.h>
#include <cuda_runtime.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>

#define __launch_bounds__(...)

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block = 1, size_t shared = 0, CUstream_st* stream = 0);

template <class Kernel>
static inline cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  return ::cudaFuncSetAttribute((const void*)kernel, attribute, value);
}

// nvcc has `min` and `max` for two numbers of one type, and for a narrow and a wide type in either order.
#define KG_EXTREMES(A, B, Result, least, most)                               \
  static inline Result min(A a, B b) { return least((Result)a, (Result)b); } \
  static inline Result max(A a, B b) { return most((Result)a, (Result)b); }
#define KG_FAMILY(Narrow, Wide, least, most)       \
  KG_EXTREMES(Narrow, Narrow, Narrow, least, most) \
  KG_EXTREMES(Narrow, Wide, Wide, least, most)     \
  KG_EXTREMES(Wide, Narrow, Wide, least, most)     \
  KG_EXTREMES(Wide, Wide, Wide, least, most)
KG_FAMILY(int, unsigned, std::min, std::max)
KG_FAMILY(long, unsigned long, std::min, std::max)
KG_FAMILY(long long, unsigned long long, std::min, std::max)
KG_FAMILY(float, double, fmin, fmax)
#undef KG_FAMILY
#undef KG_EXTREMES

// nvcc has these for float, and the C library's for double must not stand in for them.
float exp10(float) = delete;
float j0(float) = delete;
float j1(float) = delete;
float jn(int, float) = delete;
float y0(float) = delete;
float y1(float) = delete;
float yn(int, float) = delete;
