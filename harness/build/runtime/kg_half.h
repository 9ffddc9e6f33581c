// __half and __nv_bfloat16, with arithmetic through float.
#pragma once

#include "kg_math.h"
#include "kg_vectors.h"

namespace kg_emu {

struct Binary16 {
  static float decode(uint16_t bits) {
    const unsigned magnitude = bits & 0x7fff, sign = unsigned(bits & 0x8000) << 16;
    // Scaling by 2^112 moves the exponent's bias, and normalises a subnormal.
    const float value = __uint_as_float(magnitude << 13) * 0x1p112f;
    return __uint_as_float(sign | __float_as_uint(value) | (magnitude >= 0x7c00 ? 0x7f800000 : 0));
  }
  static uint16_t encode(float value) {
    const unsigned sign = __float_as_uint(value) >> 16 & 0x8000, bits = __float_as_uint(fabsf(value));
    if (value != value) return 0x7fff;
    if (fabsf(value) >= 65520.f) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | unsigned(nearbyintf(fabsf(value) * 0x1p24f));
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

struct Brain16 {
  static float decode(uint16_t bits) { return __uint_as_float(unsigned(bits) << 16); }
  static uint16_t encode(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class Format>
struct Float16 {
  uint16_t bits;
  Float16() = default;
  // Takes at::Half as well as the arithmetic types.
  template <class T, class = std::enable_if_t<std::is_convertible_v<T, float>>>
  Float16(T value) : bits(Format::encode(float(value))) {}
  operator float() const { return Format::decode(bits); }
  Float16& operator+=(float other) { return *this = float(*this) + other; }
  Float16& operator-=(float other) { return *this = float(*this) - other; }
  Float16& operator*=(float other) { return *this = float(*this) * other; }
  Float16& operator/=(float other) { return *this = float(*this) / other; }
};

template <class Format>
struct alignas(4) Pair16 {
  Float16<Format> x, y;
};

}  // namespace kg_emu

using __half = kg_emu::Float16<kg_emu::Binary16>;
using __half2 = kg_emu::Pair16<kg_emu::Binary16>;
using __nv_bfloat16 = kg_emu::Float16<kg_emu::Brain16>;
using __nv_bfloat162 = kg_emu::Pair16<kg_emu::Brain16>;
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

#define KG_BINARY(One, Two, name, result)          \
  inline One name(One a, One b) { return result; } \
  inline Two name##2(Two a, Two b) { return {name(a.x, b.x), name(a.y, b.y)}; }

#define KG_INTRINSICS(One, Two, name)                                                                \
  inline float __##name##2float(One a) { return a; }                                                 \
  inline One __float2##name(float a) { return a; }                                                   \
  inline One __float2##name##_rn(float a) { return a; }                                              \
  inline float2 __##name##22float2(Two a) { return {a.x, a.y}; }                                     \
  inline Two __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                                  \
  inline Two __floats2##name##2_rn(float a, float b) { return {a, b}; }                              \
  inline Two __float2##name##2_rn(float a) { return {a, a}; }                                        \
  inline Two __halves2##name##2(One a, One b) { return {a, b}; }                                     \
  inline Two __##name##2##name##2(One a) { return {a, a}; }                                          \
  inline One __low2##name(Two a) { return a.x; }                                                     \
  inline One __high2##name(Two a) { return a.y; }                                                    \
  inline float __low2float(Two a) { return a.x; }                                                    \
  inline float __high2float(Two a) { return a.y; }                                                   \
  inline unsigned short __##name##_as_ushort(One a) { return a.bits; }                               \
  inline One __ushort_as_##name(unsigned short a) { return kg_emu::reinterpret<One>(a); }            \
  KG_BINARY(One, Two, __hadd, float(a) + float(b))                                                   \
  KG_BINARY(One, Two, __hsub, float(a) - float(b))                                                   \
  KG_BINARY(One, Two, __hmul, float(a) * float(b))                                                   \
  KG_BINARY(One, Two, __hmax, fmaxf(a, b))                                                           \
  KG_BINARY(One, Two, __hmin, fminf(a, b))                                                           \
  inline One __hdiv(One a, One b) { return float(a) / float(b); }                                    \
  inline One __hneg(One a) { return -float(a); }                                                     \
  inline One __habs(One a) { return fabsf(a); }                                                      \
  inline One hexp(One a) { return expf(a); }                                                         \
  inline One hsqrt(One a) { return sqrtf(a); }                                                       \
  inline bool __hgt(One a, One b) { return float(a) > float(b); }                                    \
  inline bool __hlt(One a, One b) { return float(a) < float(b); }                                    \
  inline One __hfma(One a, One b, One c) { return fmaf(a, b, c); }                                   \
  inline Two __hfma2(Two a, Two b, Two c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline Two operator+(Two a, Two b) { return __hadd2(a, b); }                                       \
  inline Two operator-(Two a, Two b) { return __hsub2(a, b); }                                       \
  inline Two operator*(Two a, Two b) { return __hmul2(a, b); }

KG_INTRINSICS(__half, __half2, half)
KG_INTRINSICS(__nv_bfloat16, __nv_bfloat162, bfloat16)
#undef KG_INTRINSICS
#undef KG_BINARY
