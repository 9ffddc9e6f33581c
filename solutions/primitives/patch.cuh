// The rows, columns and channels of a plane that one thread reads or writes. `solutions/stencil/patch.py` chooses
// the accesses: a Side is a vector along the channels, or along w, and its accesses never straddle a border.
#pragma once

#include "launch.cuh"

// `bytes` must be a constant once loops are unrolled.
__device__ __forceinline__ void load_words(uint32_t (&words)[4], const void* from, int bytes) {
  if (bytes == 16) {
    const uint4 v = *static_cast<const uint4*>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if (bytes == 8) {
    const uint2 v = *static_cast<const uint2*>(from);
    words[0] = v.x, words[1] = v.y;
  } else {
    words[0] = bytes == 4 ? *static_cast<const uint32_t*>(from) : *static_cast<const uint16_t*>(from);
  }
}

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
  if constexpr (std::is_same_v<T, double>) {
    return __longlong_as_double(uint64_t(words[2 * i + 1]) << 32 | words[2 * i]);
  } else if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[i]);
  } else if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
  } else {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
}

// A tensor as a stencil walks it.
struct Volume {
  int64_t stride_n, stride_c, stride_d, stride_h;
  int d, h, w;

  Volume() = default;
  explicit Volume(const Tensor& t)
      : stride_n(t.stride.n),
        stride_c(t.stride.c),
        stride_d(t.stride.d),
        stride_h(t.stride.h),
        d(t.size.d),
        h(t.size.h),
        w(t.size.w) {}
};

template <class T, class Side>
struct Patch {
  static constexpr int kChunks = Side::kChannels / Side::kChannelVector;
  using Values = Sum<T>[Side::kRows][Side::kColumns][Side::kChannels];

  // As loaded, so that nothing waits for a load until its values are wanted. What is never used is never loaded.
  struct Raw {
    uint32_t words[Side::kRows][kChunks][Side::kAccesses][4];

    __device__ __forceinline__ void widen(Values& values) const {
#pragma unroll
      for (int row = 0; row < Side::kRows; ++row)
#pragma unroll
        for (int j = 0; j < Side::kAccesses; ++j)
#pragma unroll
          for (int i = 0; i < Side::kWidest * Side::kChannels; ++i) {
            const int along = i % Side::kWidest, c = i / Side::kWidest;
            const int column = Side::at(j) + along - Side::kFirstColumn;
            if (along < Side::width(j) && column >= 0 && column < Side::kColumns)
              values[row][column][c] =
                  element_of<T>(words[row][c / Side::kChannelVector][j], along + c % Side::kChannelVector);
          }
    }
  };

  const Volume& volume;
  const T* origin;
  int h, w;

  __device__ __forceinline__ Patch(const T* data, const Volume& volume, int n, int channel, int h, int w)
      : volume(volume),
        origin(data + n * volume.stride_n + channel * volume.stride_c +
               (h + Side::kFirstRow * Side::kRowLattice) * volume.stride_h + int64_t(w) * Side::kStrideW),
        h(h),
        w(w) {}

  // Calls `access(row, chunk, j, address)` for each access that lies inside the tensor.
  template <class Access>
  __device__ __forceinline__ void visit(int d, bool wanted, Access access) const {
    const T* start = origin + d * volume.stride_d;
    wanted = wanted && within(d, volume.d);
#pragma unroll
    for (int row = 0; row < Side::kRows; ++row, start += Side::kRowLattice * volume.stride_h) {
      const int dh = (Side::kFirstRow + row) * Side::kRowLattice;
      const bool inside = wanted && within(h + dh, volume.h);
#pragma unroll
      for (int i = 0; i < kChunks * Side::kAccesses; ++i) {
        const int chunk = i / Side::kAccesses, j = i % Side::kAccesses, dw = Side::at(j) * Side::kColumnLattice;
        const int64_t across = chunk * Side::kChannelVector * (Side::kAdjacentChannels ? 1 : volume.stride_c);
        const T* address = start + across + dw * Side::kStrideW;
        if (inside && (Side::always_inside(j) || within(w + dw, volume.w))) access(row, chunk, j, address);
      }
    }
  }

  // Zeros stand for what lies outside.
  __device__ __forceinline__ void load(int d, bool wanted, Raw& raw) const {
    raw = {};
    visit(d, wanted, [&](int row, int chunk, int j, const T* from) {
      load_words(raw.words[row][chunk][j], from, Side::width(j) * Side::kChannelVector * sizeof(T));
    });
  }

  // Starts to bring the patch into L2. Its halo is left to the threads that own it.
  __device__ __forceinline__ void prefetch(int d, bool wanted) const {
#ifndef KG_EMULATED
    visit(d, wanted, [&](int row, int, int j, const T* address) {
      if (Side::leads(j) && row >= Side::kRows - Side::kOwnRows)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    });
#endif
  }

  __device__ __forceinline__ void store(int d, bool wanted, const Values& values) const {
    constexpr int kCount = Side::kWidest * Side::kChannelVector;
    visit(d, wanted, [&](int row, int chunk, int j, const T* to) {
      Sum<T> run[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        run[i] = values[row][Side::at(j) + i % Side::kWidest][chunk * Side::kChannelVector + i / Side::kWidest];
      store_whole(Packed<T, kCount>::round(run), const_cast<T*>(to));
    });
  }
};
