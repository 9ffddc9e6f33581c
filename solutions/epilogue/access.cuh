// How a chain reads and writes its further tensors. An Access says what is known of one when the kernel is built.
#pragma once

#include "epilogue/tile.cuh"
#include "kernels/primitives/copy.cuh"

enum Pitch { kNone, kUnit, kAny };

// The assembler may repeat a load through the read-only cache at any time, so a kernel that works in place has none.
#ifdef KG_IN_PLACE
#define KG_LOAD "ld.global"
#else
#define KG_LOAD "ld.global.nc"
#endif

// The compiler may share and move these loads. Nothing writes to an operand, except a store that needs its values.
template <class Element, int kCount>
__device__ __forceinline__ Packed<Element, kCount> load_unchanging(const Element* from) {
#ifdef KG_EMULATED
  return Packed<Element, kCount>::load(from);
#else
  Packed<Element, kCount> vector;
  uint32_t* w = vector.word;
  if constexpr (vector.kBytes == 16) {
    asm(KG_LOAD ".v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
  } else if constexpr (vector.kBytes == 8) {
    asm(KG_LOAD ".v2.b32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else if constexpr (vector.kBytes == 4) {
    asm(KG_LOAD ".b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  } else {
    asm(KG_LOAD ".u16 %0, [%1];" : "=r"(w[0]) : "l"(from));
  }
  return vector;
#endif
}

template <class Part>
constexpr bool kIsStash = false;
template <int kTiles, bool kFills>
constexpr bool kIsStash<Stash<kTiles, kFills>> = true;

// Behind a branch, the compiler would put off the loads and the arithmetic that lead to the store.
template <class Element, int kCount>
__device__ __forceinline__ void store_if(bool wanted, const Packed<Element, kCount>& vector, Element* to) {
#ifndef KG_EMULATED
  const uint32_t* w = vector.word;
  if constexpr (kCount * sizeof(Element) == 16) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.v4.b32 [%0], {%2,%3,%4,%5}; }" ::"l"(to),
                 "r"(int(wanted)), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    return;
  } else if constexpr (kCount * sizeof(Element) == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.v2.b32 [%0], {%2,%3}; }" ::"l"(to),
                 "r"(int(wanted)), "r"(w[0]), "r"(w[1]));
    return;
  }
#endif
  if (wanted) vector.store(to);
}

// With kVectors the tensor is aligned, and has a vector of up to 16 bytes wherever the target has one, along each axis
// that it varies along. kQueued numbers the operands that lie just as the target does. Where a tile has kQueues, each
// of its cells has a place in shared memory for a vector of those. In a prologue it numbers all operands, for a Stash.
template <class Element, Pitch kSample, Pitch kChannel, Pitch kPosition, bool kVectors, int kQueued = -1>
struct Access {
  static __device__ constexpr int vector(Pitch pitch, int count) {
    return !kVectors || pitch == kNone ? 1 : count * sizeof(Element) < 16 ? count : 16 / sizeof(Element);
  }

  static __device__ __forceinline__ float element_in(uint4 vector, int index) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    return element_of<Element>(words, index);
  }

  template <class Tile>
  static __device__ __forceinline__ Element* address(const Strided& tensor, const Tile& t, int i, int j) {
    const auto times = [](Pitch pitch, int index, int64_t stride) -> int64_t {
      return pitch == kNone ? 0 : pitch == kUnit ? index : index * stride;
    };
    const int64_t cell =
        times(kSample, t.cells[i].n, tensor.n) + times(kPosition, t.cells[i].position, tensor.position);
    return static_cast<Element*>(tensor.data) + cell + times(kChannel, t.channel(j).index, tensor.c);
  }

  template <class Tile>
  static __device__ __forceinline__ float load(const Strided& tensor, const Tile& t, int i, int j) {
    constexpr int kCells = vector(kPosition, Tile::kCellVector), kChannels = vector(kChannel, Tile::kChannelVector);
    const Element* first = address(tensor, t, i - i % kCells, j - j % kChannels);
    const int own = i % kCells + j % kChannels;
    if constexpr (Tile::kQueues && kQueued >= 0) {
      return element_in(*t.part->queued(i, kQueued), j);
    } else if constexpr (kIsStash<decltype(t.part)> && kChannel == kUnit && kChannels * sizeof(Element) == 16) {
      uint4* const place = t.part.at(kQueued, j / kChannels);
      if constexpr (decltype(t.part)::kFills) {
        if (own == 0) copy_async(place, reinterpret_cast<const uint4*>(first));
        return 0;
      }
      return element_in(*place, own);
    } else if constexpr (sizeof(Element) > 1) {
      return element_of<Element>(load_unchanging<Element, kCells * kChannels>(first).word, own);
    } else if constexpr (kCells * kChannels > 1) {
      const auto bytes = load_unchanging<uint16_t, kCells * kChannels / 2>(reinterpret_cast<const uint16_t*>(first));
      return (bytes.word[own / 4] & 0xffu << own % 4 * 8) != 0;
    } else {
      return *first;
    }
  }

  template <class Tile>
  static __device__ __forceinline__ void prefetch(const Strided& tensor, const Tile& t) {
#ifndef KG_EMULATED
#pragma unroll
    for (int j = 0; j < Tile::kChannels; j += vector(kChannel, Tile::kChannelVector))
#pragma unroll
      for (int i = 0; i < Tile::kCells; i += vector(kPosition, Tile::kCellVector))
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address(tensor, t, i, j)));
#endif
  }

  // A value waits in `held` until its vector is whole.
  template <class Tile>
  static __device__ __forceinline__ void store(const Strided& tensor, const Tile& t, int i, int j, float value,
                                               float (&held)[Tile::kCells][Tile::kChannels]) {
    constexpr int kCells = vector(kPosition, Tile::kCellVector), kChannels = vector(kChannel, Tile::kChannelVector);
    held[i][j] = value;
    if ((i + 1) % kCells || (j + 1) % kChannels) return;
    i -= kCells - 1, j -= kChannels - 1;
    float values[kCells * kChannels];
#pragma unroll
    for (int e = 0; e < kCells * kChannels; ++e) values[e] = held[i + e % kCells][j + e / kCells];
    const bool owned = kChannel != kNone || Tile::Sharers::is_first();
    store_if(owned && t.cells[i].real && t.channel(j).real, Packed<Element, kCells * kChannels>::round(values),
             address(tensor, t, i, j));
  }
};
