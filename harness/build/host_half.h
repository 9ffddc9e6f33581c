// Declares what nvcc gives a unit's host code, for a half that the host's compiler builds alone. A use of anything
// else of nvcc's does not compile, and the unit is then built whole.
#include <assert.h>
#include <cuda_runtime.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define __launch_bounds__(...)

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block = 1, size_t shared = 0, CUstream_st* stream = 0);

template <class Kernel>
static inline cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  return ::cudaFuncSetAttribute((const void*)kernel, attribute, value);
}

#define KG_EXTREMES(T)                                    \
  static inline T min(T a, T b) { return a < b ? a : b; } \
  static inline T max(T a, T b) { return a > b ? a : b; }
KG_EXTREMES(int)
KG_EXTREMES(unsigned)
KG_EXTREMES(long)
KG_EXTREMES(unsigned long)
KG_EXTREMES(long long)
KG_EXTREMES(unsigned long long)
#undef KG_EXTREMES
static inline float min(float a, float b) { return fminf(a, b); }
static inline float max(float a, float b) { return fmaxf(a, b); }
static inline double min(double a, double b) { return fmin(a, b); }
static inline double max(double a, double b) { return fmax(a, b); }
