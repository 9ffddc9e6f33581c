// The rows, columns and channels of a plane that one thread reads or writes. `patch.py` chooses
// the accesses: a Side is a vector along the channels, or along w, and its accesses never straddle a border.
#pragma once

#include "epilogue/visitor.cuh"
#include "stencil/volume.cuh"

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

// What a patch needs only to show its values to a visitor.
struct Owner {
#ifdef KG_FUSED
  int n, channel, tile = 0, tiles = 0;
  Visitor visitor{};

  __device__ Owner(int n, int channel) : n(n), channel(channel) {}
  // The patch is one of `tiles` in each plane, and `spot` counts through those first.
  __device__ void serve(const Visitor& own, int spot, int count) { visitor = own, tile = spot % count, tiles = count; }
#else
  __device__ Owner(int, int) {}
  __device__ void serve(const Visitor&, int, int) {}
#endif
};

// What lies outside reads as zero, or with kLowest as minus infinity.
template <class T, class Side, bool kLowest = false>
struct Patch : Owner {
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
      : Owner(n, channel),
        volume(volume),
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

  __device__ __forceinline__ void load(int d, bool wanted, Raw& raw) const {
    raw = {};
#pragma unroll
    for (int i = 0; i < (kLowest ? Side::kRows * kChunks * Side::kAccesses * 4 : 0); ++i)
      raw.words[i / 4 / Side::kAccesses / kChunks][i / 4 / Side::kAccesses % kChunks][i / 4 % Side::kAccesses][i % 4] =
          lowest_word<T>(i);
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

  // Choices and other integers pass the visitor by.
  __device__ __forceinline__ void store(int d, bool wanted, Values& values) const {
#ifdef KG_FUSED
    if constexpr (!std::is_integral_v<T>)
      if (wanted && within(d, volume.d)) show(d, values);
#endif
    constexpr int kCount = Side::kWidest * Side::kChannelVector;
    visit(d, Fused::kStores && wanted, [&](int row, int chunk, int j, const T* to) {
      Sum<T> run[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        run[i] = values[row][Side::at(j) + i % Side::kWidest][chunk * Side::kChannelVector + i / Side::kWidest];
      store_whole(Packed<T, kCount>::round(run), const_cast<T*>(to));
    });
  }

#ifdef KG_FUSED
  __device__ __forceinline__ void show(int d, Values& values) const {
    const auto at = [&](int i, int c) {
      return Extent{n, channel + c, d, h + i / Side::kColumns * Side::kRowLattice,
                    w + i % Side::kColumns * Side::kColumnLattice};
    };
    visitor.visit<TileShape<Side::kRows * Side::kColumns, Side::kChannels, false, Side::kWidest, Side::kChannelVector>>(
        [&](int i) { return cell_of(at(i, 0), volume); },
        [&](int c) { return Channel{int(site_of(at(0, c), volume).c), true}; },
        [&](int i, int c) -> Sum<T>& { return values[i / Side::kColumns][i % Side::kColumns][c]; },
        View::kBatchAsDepth ? Part{d, tile} : Part{n, d * tiles + tile});
  }
#endif
};
