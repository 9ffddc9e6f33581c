// The product of 64 rows by N columns over 32 bytes of depth, by four warps, with the columns in shared memory and the
// rows there or in registers. Warp w gets rows 16w to 16w + 15, in the fragments of mma.cuh: four registers for each 8
// columns.
//
// Hopper does it with `wgmma`, asynchronously. Other GPUs use `ldmatrix` and `mma.sync` on the same layout.
#pragma once

#include "mma.cuh"

// The columns of each product of a tile. A narrow product takes as long as one of about 56 columns. From 64 on, a wider
// one gains nothing, and ties more registers together.
constexpr int kWidestProduct = 160;
template <int kColumns>
constexpr int kProductColumns = kColumns <= kWidestProduct ? kColumns
                                : kColumns % 128 == 64     ? 64
                                                           : kColumns / 2;

// The vector at which a descriptor starts. In a cluster, the upper bits of an address name the block.
template <bool kInCluster>
__device__ __forceinline__ uint32_t first_vector(const uint4* start) {
  return (kInCluster ? shared_address(start) % (1 << 18) : shared_address(start)) / 16;
}

// An operand is made of runs of 8 adjacent 16-byte vectors, one for each of 8 rows (or columns). A run may start at
// any vector, which is what lets a convolution's taps share one tile. Distances are in vectors.
template <int kNextRun, int kNextDepth, bool kInCluster = false>
struct Operand {
  const uint4* start;

  __device__ __forceinline__ const uint4* at(int row, int depth) const {
    return start + row / 8 * kNextRun + row % 8 + depth * kNextDepth;
  }
  // The unswizzled, depth-major matrix descriptor of wgmma.
  __device__ __forceinline__ uint64_t descriptor() const {
    return uint64_t(kNextRun) << 32 | (first_vector<kInCluster>(start) + (kNextDepth << 16));
  }
};

// Permutes the vectors of each 128 bytes by their address, so that eight rows of kWidth vectors share no bank.
template <int kWidth>
__device__ __forceinline__ uint4* swizzled(uint32_t address) {
  return shared_vector(address ^ (address >> 3 & (kWidth - 1) << 4));
}

// The upper half of a swizzled operand's descriptor: its mode, and the distance between runs of eight rows.
template <int kWidth>
constexpr uint64_t kSwizzle = uint64_t(kWidth == 8   ? 1
                                       : kWidth == 4 ? 2
                                                     : 3)
                                  << 62 |
                              uint64_t(8 * kWidth) << 32;

// Each row (or column) holds kWidth vectors of depth side by side, swizzled. The first row must start at a multiple of
// 8 * kWidth vectors, and `start` may lie an even number of vectors into it.
template <int kWidth, bool kInCluster = false>
struct OperandSwizzled {
  const uint4* start;

  __device__ __forceinline__ const uint4* at(int row, int depth) const {
    return swizzled<kWidth>(shared_address(start + row * kWidth + depth));
  }
  __device__ __forceinline__ uint64_t descriptor() const {
    return kSwizzle<kWidth> | (first_vector<kInCluster>(start) + (1 << 16));
  }
};

// Columns for `multiply_held<true>`. Each step of depth holds kWidth vectors of them side by side, swizzled, and the
// next kWidth lie kNextSet further on. It must start at a multiple of 8 * kWidth vectors.
template <int kWidth, int kNextSet>
struct OperandAcross {
  const uint4* start;

  __device__ __forceinline__ const uint4* at(int row, int depth) const {
    const int vector = row / 8 / kWidth * kNextSet + row / 8 % kWidth + (depth * 8 + row % 8) * kWidth;
    return row % 8 + depth ? swizzled<kWidth>(shared_address(start + vector)) : start + vector;
  }
  __device__ __forceinline__ uint64_t descriptor() const {
    if (kWidth == 1) return Operand<kNextSet, 8>{start}.descriptor();
    return kSwizzle<kWidth> | (shared_address(start) / 16 + (kNextSet << 16));
  }
};

template <class T, int N>
struct WarpProduct {
  template <class A, class B>
  static __device__ __forceinline__ void multiply(float (&sums)[N / 2], A a, B b) {
    const int lane = threadIdx.x % 32;
    uint32_t rows[4];
    load_matrices(rows, a.at(threadIdx.x / 32 % 4 * 16 + lane % 16, lane / 16));
    multiply_held(sums, rows, b);
  }
  // With kAcross (16-bit types only), a vector of `b` holds 8 columns at one step of depth.
  template <bool kAcross = false, class B>
  static __device__ __forceinline__ void multiply_held(float (&sums)[N / 2], const uint32_t (&rows)[4], B b) {
    multiply_all<1, kAcross>([&](int, int j) KG_INLINE { return sums + 4 * j; }, [&](int) KG_INLINE { return rows; },
                             b);
  }
  // Reads the columns once for kCount fragments. `sums_of(i, j)` are those of the `i`th in the `j`th 8 columns.
  template <int kCount, bool kAcross, class Sums, class Fragments, class B>
  static __device__ __forceinline__ void multiply_all(Sums sums_of, Fragments rows_of, B b) {
    const int lane = threadIdx.x % 32;
    uint32_t columns[N == 8 ? 2 : 4];
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const uint4* own = b.at(8 * j + lane / 16 * 8 % N + lane % 8, lane / 8 % 2);
      if (j % 2 == 0) kAcross ? load_transposed(columns, own) : load_matrices(columns, own);
#pragma unroll
      for (int i = 0; i < kCount; ++i) mma<T>(sums_of(i, j), rows_of(i), columns + j % 2 * 2);
    }
  }
  static __device__ __forceinline__ void publish() {}
  static __device__ __forceinline__ void begin() {}
  static __device__ __forceinline__ void commit() {}
  template <int kPending = 0>
  static __device__ __forceinline__ void await() {}
  static __device__ __forceinline__ void pin(float (&)[N / 2]) {}
  static __device__ __forceinline__ void pin_held(uint32_t (&)[4]) {}
};

#ifndef KG_EMULATED

#define KG_SUMS_4(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define KG_SUMS_8(i) KG_SUMS_4(i), KG_SUMS_4(i + 4)
#define KG_SUMS_16(i) KG_SUMS_8(i), KG_SUMS_8(i + 8)
#define KG_SUMS_32(i) KG_SUMS_16(i), KG_SUMS_16(i + 16)
#define KG_SUMS_48(i) KG_SUMS_32(i), KG_SUMS_16(i + 32)
#define KG_SUMS_56(i) KG_SUMS_48(i), KG_SUMS_8(i + 48)
#define KG_SUMS_64(i) KG_SUMS_32(i), KG_SUMS_32(i + 32)
#define KG_SUMS_80(i) KG_SUMS_64(i), KG_SUMS_16(i + 64)
#define KG_NAMES_4 "%0,%1,%2,%3"
#define KG_NAMES_8 KG_NAMES_4 ",%4,%5,%6,%7"
#define KG_NAMES_16 KG_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define KG_NAMES_32 KG_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define KG_NAMES_48 KG_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define KG_NAMES_56 KG_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define KG_NAMES_64 KG_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define KG_NAMES_80 KG_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
// clang-format off
#define KG_WGMMA(n, count, operands, types, transposes, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" KG_NAMES_##count "}, " operands ", 1, 1, 1"   \
               transposes ";" : KG_SUMS_##count(0) : __VA_ARGS__)
// clang-format on
#define KG_WIDTH(n, count, operands, transposes, ...)                                                                  \
  if constexpr (N == n && std::is_same_v<T, float>) KG_WGMMA(n, count, operands, "k8.f32.tf32.tf32", "", __VA_ARGS__); \
  if constexpr (N == n && std::is_same_v<T, __half>)                                                                   \
    KG_WGMMA(n, count, operands, "k16.f32.f16.f16", transposes, __VA_ARGS__);                                          \
  if constexpr (N == n && std::is_same_v<T, __nv_bfloat16>)                                                            \
    KG_WGMMA(n, count, operands, "k16.f32.bf16.bf16", transposes, __VA_ARGS__);

template <class T, int N>
struct WarpgroupProduct {
  static_assert(N == 8 || N == 16 || N == 112 || (N % 32 == 0 && N <= kWidestProduct));

  template <class A, class B>
  static __device__ __forceinline__ void multiply(float (&s)[N / 2], A a, B b) {
    static_assert((N & (N - 1)) == 0);
    const uint64_t da = a.descriptor(), db = b.descriptor();
#define KG_SHARED(n, count, operands) KG_WIDTH(n, count, operands, ", 0, 0", "l"(da), "l"(db))
    KG_SHARED(8, 4, "%4, %5")
    KG_SHARED(16, 8, "%8, %9")
    KG_SHARED(32, 16, "%16, %17")
    KG_SHARED(64, 32, "%32, %33")
    KG_SHARED(128, 64, "%64, %65")
  }

  // The registers of `a` must not change before await().
  template <bool kAcross = false, class B>
  static __device__ __forceinline__ void multiply_held(float (&s)[N / 2], const uint32_t (&a)[4], B b) {
    const uint64_t db = b.descriptor();
#define KG_HELD(n, count, operands)                                                          \
  if constexpr (kAcross) {                                                                   \
    KG_WIDTH(n, count, operands, ", 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(db)) \
  } else {                                                                                   \
    KG_WIDTH(n, count, operands, ", 0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(db)) \
  }
    KG_HELD(8, 4, "{%4,%5,%6,%7}, %8")
    KG_HELD(16, 8, "{%8,%9,%10,%11}, %12")
    KG_HELD(32, 16, "{%16,%17,%18,%19}, %20")
    KG_HELD(64, 32, "{%32,%33,%34,%35}, %36")
    KG_HELD(96, 48, "{%48,%49,%50,%51}, %52")
    KG_HELD(112, 56, "{%56,%57,%58,%59}, %60")
    KG_HELD(128, 64, "{%64,%65,%66,%67}, %68")
    KG_HELD(160, 80, "{%80,%81,%82,%83}, %84")
  }

  // Shows this thread's writes to shared memory to the tensor cores. Call it before the barrier.
  static __device__ __forceinline__ void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
  static __device__ __forceinline__ void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  static __device__ __forceinline__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  // Waits for all but the last kPending commits.
  template <int kPending = 0>
  static __device__ __forceinline__ void await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }
  // Keeps the compiler from moving a use of the sums across begin() or await().
  static __device__ __forceinline__ void pin(float (&sums)[N / 2]) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }
  static __device__ __forceinline__ void pin_held(uint32_t (&rows)[4]) {
#pragma unroll
    for (uint32_t& word : rows) asm volatile("" : "+r"(word)::"memory");
  }
};

#else

template <class T, int N>
struct WarpgroupProduct : WarpProduct<T, N> {
  template <class A, class B>
  static void multiply(float (&sums)[N / 2], A a, B b) {
    accumulate(sums, a.descriptor(), b.descriptor());
  }

  static __attribute__((noinline)) void accumulate(float* sums, uint64_t a, uint64_t b) {
    const auto word = [](uint64_t descriptor, int row, int i) {
      const auto field = [&](int shift) { return int(descriptor >> shift & 0x3fff); };
      const int vector = field(0) + row / 8 * field(32) + row % 8 + i / 4 * field(16);
      return reinterpret_cast<const uint32_t*>(kg_emu::dynamic_shared)[4 * vector + i % 4];
    };
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
    for (int r = 0; r < N / 2; ++r)
      for (int i = 0; i < 8; ++i)
        sums[r] += twin::dot<T>(word(a, row + r / 2 % 2 * 8, i), word(b, r / 4 * 8 + lane % 4 * 2 + r % 2, i));
  }
};

#endif
