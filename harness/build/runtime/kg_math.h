// Device math and integer intrinsics. The fast approximations are exact here.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.141592654f
#define CUDART_INF ((double)INFINITY)
#define CUDART_PI M_PI

namespace kg_emu {
template <class To, class From>
To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <class A, class B>
using Common = std::enable_if_t<!std::is_class_v<A> && !std::is_class_v<B>, decltype(A() + B())>;
}  // namespace kg_emu

// As on the device, a NaN operand loses.
template <class A, class B, class R = kg_emu::Common<A, B>>
constexpr R min(A a, B b) {
  return R(b) < R(a) || a != a ? R(b) : R(a);
}
template <class A, class B, class R = kg_emu::Common<A, B>>
constexpr R max(A a, B b) {
  return R(b) > R(a) || a != a ? R(b) : R(a);
}

// glibc declares these names itself.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float normcdff(float x) { return 0.5f * erfcf(-x * float(M_SQRT1_2)); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }

inline float __int2float_rn(int x) { return float(x); }
inline int __float2int_rn(float x) { return int(nearbyintf(x)); }
inline int __float2int_rz(float x) { return int(x); }
inline int __float2int_rd(float x) { return int(floorf(x)); }
inline int __float2int_ru(float x) { return int(ceilf(x)); }
inline int __float_as_int(float x) { return kg_emu::reinterpret<int>(x); }
inline unsigned __float_as_uint(float x) { return kg_emu::reinterpret<unsigned>(x); }
inline float __int_as_float(int x) { return kg_emu::reinterpret<float>(x); }
inline float __uint_as_float(unsigned x) { return kg_emu::reinterpret<float>(x); }
inline long long __double_as_longlong(double x) { return kg_emu::reinterpret<long long>(x); }
inline double __longlong_as_double(long long x) { return kg_emu::reinterpret<double>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> (shift & 31);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

#define KG_LOAD(name)        \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
KG_LOAD(__ldg)
KG_LOAD(__ldca)
KG_LOAD(__ldcg)
KG_LOAD(__ldcs)
#undef KG_LOAD

template <class T>
void __stcs(T* address, T value) {
  *address = value;
}
template <class T>
void __stcg(T* address, T value) {
  *address = value;
}
