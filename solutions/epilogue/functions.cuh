// The functions of operations.py that are more than one instruction. Each is within a few millionths of the true value,
// takes at most two results of the special-function unit, and treats infinities and NaN as PyTorch does.
#pragma once

#include "kernels/primitives/numeric.cuh"

namespace fast {

#ifdef KG_EMULATED
inline float exp2(float x) { return exp2f(x); }
inline float log2(float x) { return log2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float normal_reciprocal(float x) { return 1 / x; }
#else
#define KG_SPECIAL(name, instruction)              \
  __device__ __forceinline__ float name(float x) { \
    asm(instruction ".f32 %0, %0;" : "+f"(x));     \
    return x;                                      \
  }
KG_SPECIAL(exp2, "ex2.approx.ftz")
KG_SPECIAL(log2, "lg2.approx.ftz")
KG_SPECIAL(reciprocal, "rcp.approx")
KG_SPECIAL(normal_reciprocal, "rcp.approx.ftz")  // It is quicker, but takes a subnormal number for zero.
#undef KG_SPECIAL
#endif

__device__ __forceinline__ float max(float a, float b) {
#if __CUDA_ARCH__ >= 800 && !defined(KG_EMULATED)
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

__device__ __forceinline__ float min(float a, float b) {
#if __CUDA_ARCH__ >= 800 && !defined(KG_EMULATED)
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

__device__ __forceinline__ float exp(float x) { return exp2(x * kLog2E); }
__device__ __forceinline__ float sigmoid(float x) { return normal_reciprocal(1 + exp2(x * -kLog2E)); }

// Near zero the difference would cancel, and a series takes over. So it does in the next two.
__device__ __forceinline__ float tanh(float x) {
  const float far = 1 - 2 * normal_reciprocal(1 + exp2(x * (2 * kLog2E)));
  return fabsf(x) < 0.06f ? x + x * (x * x * (-1.f / 3)) : far;
}

__device__ __forceinline__ float expm1(float x) {
  return fabsf(x) < 0.04f ? x + x * x * (0.5f + x * (1.f / 6)) : exp(x) - 1;
}

__device__ __forceinline__ float softplus(float x) {
  const float u = exp2(fabsf(x) * -kLog2E);
  return max(x, 0) + (u < 0.06f ? u + u * u * (-0.5f + u * (1.f / 3 - 0.25f * u)) : log2(1 + u) * kLn2);
}

// With n = e^x (e^x + 2), the tanh of softplus is n / (n + 2). From 20 up that is 1.
__device__ __forceinline__ float mish(float x) {
  const float e = exp(fminf(x, 20)), n = e * (e + 2);
  return x * (n * normal_reciprocal(n + 2));
}

// The polynomial is a minimax fit to the logarithm of the normal distribution's tail, and falls without end.
__device__ __forceinline__ float gelu(float x) {
  const float a = fabsf(x);
  const float slope = -1.1510391f + a * (-0.45948055f + a * (-0.052266214f + a * (0.00725065f + a * -0.00049611053f)));
  return fmaf(a, 0.5f - exp2(a * slope - 1), 0.5f * x);
}

// Formula 26.2.17 of Abramowitz and Stegun. GELU's slope passes through zero, where the fit above would be too coarse.
// The compiler shares the exponential with the density in that slope.
__device__ __forceinline__ float normal_cdf(float x) {
  const float t = normal_reciprocal(1 + 0.2316419f * fabsf(x));
  const float ratio =
      t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f))));
  const float tail = exp2(x * x * (-0.5f * kLog2E)) * ratio;
  return x < 0 ? tail : 1 - tail;
}

// A float from 2^23 up is an integer of 24 bits times 2^i. This holds what 2^i radians leave of a whole turn, as the
// sum of two floats. The last entry is for infinities and NaN.
struct Turns {
  static constexpr int kShifts = 105;
  struct alignas(8) Entry {
    float high, low;
  } of[kShifts + 1];
};

// It is no constructor, since nvcc silently leaves an object with one as zeros on the device.
constexpr Turns make_turns() {
  constexpr uint64_t kBits[] = {0x28be60db9391054a, 0x7f09d5f47d4d3770, 0x36d8a5664f10e410};  // Of 1 / (2 pi).
  Turns made = {};
  for (int i = 0; i < Turns::kShifts; ++i) {
    const double rest = int64_t(kBits[i / 64] << i % 64 | kBits[i / 64 + 1] >> 1 >> (63 - i % 64)) * 0x1p-64;
    made.of[i] = {float(rest), float(rest - float(rest))};
  }
  made.of[Turns::kShifts].high = __builtin_nanf("");
  return made;
}

// Returns an angle in turns, from -1/2 to 1/2. It has no branch, where those of sinf make a long chain slow to build.
__device__ __forceinline__ float turns(float x) {
  static constexpr Turns kTurns = make_turns();
  const int shift = ::max(int(__float_as_uint(x) >> 23 & 255) - 150, 0);
  const float whole = __uint_as_float(__float_as_uint(x) - (shift << 23));
  const auto [high, low] = kTurns.of[shift];
  const float near = fmaf(whole, low, fmaf(whole, high, -rintf(whole * high)));
  return near - rintf(near);
}

// The first two factors hold the zeros, and the rest is a least-squares fit.
__device__ __forceinline__ float sine_of_turns(float t) {
  const float s = t * t;
  return t * fmaf(-t, t, 0.25f) *
         (25.132738f + s * (-64.834625f + s * (67.036987f + s * (-38.053646f + s * 12.050049f))));
}

__device__ __forceinline__ float sin(float x) { return sine_of_turns(turns(x)); }
__device__ __forceinline__ float cos(float x) { return sine_of_turns(0.25f - fabsf(turns(x))); }

// Saturation makes 0 of NaN, which the product brings back.
__device__ __forceinline__ float hardswish(float x) { return x * __saturatef(x * (1.f / 6) + 0.5f); }

}  // namespace fast
