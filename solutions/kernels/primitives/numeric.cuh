// Element types, vectors of them, and index arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#include <algorithm>
#include <type_traits>

// A lambda that is called many times is otherwise inlined too late to keep its arrays in registers.
#ifdef KG_EMULATED
#define KG_INLINE
#else
#define KG_INLINE __attribute__((always_inline))
#endif

// Sums are kept in float32, unless the elements are wider. Integers, which must be small, are kept in an int.
template <class T>
using Sum =
    std::conditional_t<std::is_integral_v<T>, int, std::conditional_t<std::is_same_v<T, double>, double, float>>;

template <class T>
__device__ __forceinline__ Sum<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __uint_as_float(uint32_t(__bfloat16_as_ushort(value)) << 16);
  } else {
    return value;
  }
}

template <class T>
__device__ __forceinline__ T narrow(Sum<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Two 16-bit elements in one word, by one instruction.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// The value that a store would keep. The upper half of a pair of bfloat16 is already in a float's place.
template <class T>
__device__ __forceinline__ Sum<T> rounded(Sum<T> value) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __uint_as_float(narrow_pair<T>(0, value));
  } else {
    return widen(narrow<T>(value));
  }
}

// N elements as the 32-bit words that one aligned access moves. A lone 16-bit element takes a word's low half.
template <class T, int N>
struct Packed {
  static constexpr int kBytes = N * sizeof(T), kWords = (kBytes + 3) / 4;
  static_assert(kBytes == 2 || kBytes == 4 || kBytes == 8 || kBytes == 16);
  uint32_t word[kWords];

  static __device__ __forceinline__ Packed load(const T* from) {
    if constexpr (kBytes == 2) {
      return {{*reinterpret_cast<const uint16_t*>(from)}};
    } else if constexpr (kBytes == 4) {
      return {{*reinterpret_cast<const uint32_t*>(from)}};
    } else if constexpr (kBytes == 8) {
      const uint2 v = *reinterpret_cast<const uint2*>(from);
      return {{v.x, v.y}};
    } else {
      const uint4 v = *reinterpret_cast<const uint4*>(from);
      return {{v.x, v.y, v.z, v.w}};
    }
  }

  __device__ __forceinline__ void store(T* to) const {
    if constexpr (kBytes == 2) {
      *reinterpret_cast<uint16_t*>(to) = word[0];
    } else if constexpr (kBytes == 4) {
      *reinterpret_cast<uint32_t*>(to) = word[0];
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = make_uint2(word[0], word[1]);
    } else {
      *reinterpret_cast<uint4*>(to) = make_uint4(word[0], word[1], word[2], word[3]);
    }
  }

  static __device__ __forceinline__ Packed round(const Sum<T>* values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_integral_v<T> && sizeof(T) == 2) {
        packed.word[i] = values[2 * i] | values[2 * i + (N > 1)] << 16;
      } else if constexpr (std::is_integral_v<T>) {
        packed.word[i] = i * 4 % sizeof(T) ? 0 : values[i * 4 / sizeof(T)];
      } else if constexpr (sizeof(T) == 2) {
        packed.word[i] = narrow_pair<T>(values[2 * i], N > 1 ? values[2 * i + (N > 1)] : 0.f);
      } else if constexpr (sizeof(T) == 4) {
        packed.word[i] = __float_as_uint(values[i]);
      } else {
        packed.word[i] = uint64_t(__double_as_longlong(values[i / 2])) >> i % 2 * 32;
      }
    }
    return packed;
  }
};

// In PTX, because the compiler splits a vector's store into words where neighbouring rows share values.
template <class T, int N>
__device__ __forceinline__ void store_whole(const Packed<T, N>& vector, T* to) {
#ifndef KG_EMULATED
  const uint32_t* w = vector.word;
  if constexpr (N * sizeof(T) == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    return;
  } else if constexpr (N * sizeof(T) == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
    return;
  }
#endif
  vector.store(to);
}

template <class T>
__device__ __forceinline__ Sum<T> element_of(const uint32_t* words, int i) {
  if constexpr (std::is_integral_v<T>) {
    return sizeof(T) == 2 ? words[i / 2] >> i % 2 * 16 & 0xffff : words[i * sizeof(T) / 4];
  } else if constexpr (std::is_same_v<T, double>) {
    return __longlong_as_double(uint64_t(words[2 * i + 1]) << 32 | words[2 * i]);
  } else if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[i]);
  } else if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
  } else {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
}

// Word `i` of a vector that holds minus infinity throughout.
template <class T>
__device__ constexpr uint32_t lowest_word(int i) {
  if (sizeof(T) == 8) return i % 2 ? 0xfff00000 : 0;
  return sizeof(T) == 4 ? 0xff800000 : std::is_same_v<T, __half> ? 0xfc00fc00 : 0xff80ff80;
}

// Element `i` of two vectors of 16-bit elements, side by side in one word.
template <class Vector>
__device__ __forceinline__ uint32_t interleave(const Vector& low, const Vector& high, int i) {
  return __byte_perm(low.word[i / 2], high.word[i / 2], i % 2 ? 0x7632 : 0x5410);
}

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// Rounds towards minus infinity.
__host__ __device__ constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -ceil_div(-a, b); }

__device__ __forceinline__ bool within(int index, int size) { return unsigned(index) < unsigned(size); }

// Division of numbers under 2^31 by a divisor that the host knows, as a multiplication.
struct Divisor {
  uint32_t value, multiplier, shift;

  Divisor() = default;
  __host__ __device__ explicit Divisor(uint32_t divisor) : value(divisor), shift(0) {
    while ((uint64_t(1) << shift) < divisor) ++shift;
    multiplier = (((uint64_t(1) << shift) - divisor) << 32) / divisor + 1;
  }

  // Leaves the quotient in `index`, and returns the remainder.
  __device__ __forceinline__ int peel(int& index) const {
    const int whole = index;
    index = (__umulhi(whole, multiplier) + whole) >> shift;
    return whole - index * value;
  }
};
