// How the staged kernels divide a block's warpgroups. kConsumers of them multiply, and kLoaders load. Hopper has four,
// which trade registers. Other GPUs multiply with `mma.sync`, and have three where the consumers need the registers.
//
// Stages pass between them through a ring in shared memory. The loaders form kTeams teams, which take turns.
#pragma once

// Warpgroups that multiply, those that load, and the teams of the latter.
using plan::kConsumers, plan::kLoaders, plan::kTeams;
// For each thread.
using plan::kConsumerRegisters;
// The ring's length, and the size of a stage.
using plan::kStages, plan::kStageVectors;
// The part of a stage that holds the operand along M.
using plan::Rows;
// N of a block, and the fragments that are loaded together.
using plan::kColumns, plan::kBatch;

#include "kernels/primitives/pipeline.cuh"
#include "kernels/primitives/warpgroup.cuh"

namespace {

constexpr int kThreads = kHasWgmma ? 512 : 128 * (kConsumers + kLoaders), kTeamThreads = 128 * kLoaders / kTeams;
constexpr int kLoaderRegisters = (512 - kConsumers * kConsumerRegisters) / (4 - kConsumers);
constexpr int kSharedBytes = 16 * (2 * kStages + kStages * kStageVectors);
// A parity tells only two phases apart, so no team may get a whole round ahead.
static_assert(kTeams <= kStages);

template <int N>
using ProductOf = std::conditional_t<kHasWgmma, WarpgroupProduct<T, N>, WarpProduct<T, N>>;

class Ring {
  uint4* shared;
  int slot = 0, team = 0;
  uint32_t parity = 0;

  __device__ Barrier& empty() const { return reinterpret_cast<Barrier*>(shared + kStages * kStageVectors)[2 * slot]; }

 public:
  // The whole block must call it. A stage is full after `arrivals`.
  __device__ __forceinline__ Ring(uint4* shared, int arrivals) : shared(shared) {
    if (threadIdx.x == 0)
      for (int i = 0; i < 2 * kStages; ++i) (&empty())[i].reset(i % 2 ? arrivals : 128 * kConsumers);
    ProductOf<8>::publish();
    __syncthreads();
  }

  // The shuffle tells the compiler that this is the same across a warp.
  static __device__ int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
  static __device__ int team_thread() { return (threadIdx.x - 128 * kConsumers) % kTeamThreads; }

  __device__ uint4* stage() const { return shared + slot * kStageVectors; }
  __device__ Barrier& full() const { return (&empty())[1]; }
  __device__ bool is_own_turn() const { return kTeams == 1 || team == threadIdx.x / 128 - kConsumers; }
  __device__ void await_empty() const { empty().await(parity ^ 1); }
  __device__ void await_full() const { full().await(parity); }

  // Of a further barrier for each stage.
  __device__ Barrier& own(Barrier* barriers) const { return barriers[slot]; }
  __device__ void await(Barrier* barriers) const { own(barriers).await(parity); }

  // Every thread arrives for itself: racecheck does not see one lane arrive for its warp.
  __device__ void publish() const { full().arrive(); }
  __device__ void release() const { empty().arrive(); }
  __device__ __forceinline__ void advance() {
    team = (team + 1) % kTeams;
    if (++slot == kStages) slot = 0, parity ^= 1;
  }
};

// What has passed through the loaders' registers or a tensor map was rounded there.
__device__ __forceinline__ void round_fragment(uint32_t (&rows)[4]) {
#pragma unroll
  for (int i = 0; i < (Rows::kIsUnrounded ? 4 : 0); ++i) rows[i] = round_to_tf32(rows[i]);
}

// The sums of 64 rows by kColumns columns, kCount times over, for one warpgroup.
template <int kCount>
struct Sums {
  static constexpr int kPiece = kProductColumns<kColumns>, kPieces = kColumns / kPiece;
  using Product = ProductOf<kPiece>;
  float of[kCount][kPieces][kPiece / 2];

  // In the thread's upper or lower row, and its `j`th column.
  __device__ __forceinline__ float& at(int i, int half, int j) {
    return of[i][j / (kPiece / 4)][j % (kPiece / 4) / 2 * 4 + half * 2 + j % 2];
  }
  static __device__ int column(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

  template <bool kAcross, class B>
  __device__ __forceinline__ void add(int i, const uint32_t (&rows)[4], B b) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      Product::template multiply_held<kAcross>(of[i][piece], rows, B{b.at(piece * kPiece, 0)});
  }

  // With `mma.sync`, each warp reads the columns itself, so it does that once for `rows_of(i)` of all its sums.
  template <bool kAcross, class Fragments, class B>
  __device__ __forceinline__ void add_to_all(Fragments rows_of, B b) {
    const auto sums_of = [&](int i, int j) KG_INLINE { return &at(i, 0, 2 * j); };
    WarpProduct<T, kColumns>::template multiply_all<kCount, kAcross>(sums_of, rows_of, b);
  }

  // Calls `load(f, rows)` and then `multiply(f, rows)` for each fragment. One batch is loaded while another runs.
  template <int kFragments, class Load, class Multiply>
  __device__ __forceinline__ void each_fragment(Load load, Multiply multiply) {
    pin();
    batches<0, kFragments, kFragments>(load, multiply);
    Product::await();
    pin();
  }

  // By recursion, because `#pragma unroll` gives up on long loops, and `wgmma` then stalls at every branch.
  template <int kFirst, int kEnd, int kFragments, class Load, class Multiply>
  __device__ __forceinline__ void batches(Load load, Multiply multiply) {
    constexpr int kSize = kEnd - kFirst;
    if constexpr (kSize > kBatch) {
      constexpr int kMiddle = kFirst + ceil_div(kSize, kBatch) / 2 * kBatch;
      batches<kFirst, kMiddle, kFragments>(load, multiply);
      batches<kMiddle, kEnd, kFragments>(load, multiply);
    } else {
      uint32_t rows[kSize][4];
#pragma unroll
      for (int f = 0; f < kSize; ++f) load(kFirst + f, rows[f]);
#pragma unroll
      for (int f = 0; f < kSize; ++f) {
        round_fragment(rows[f]);
        Product::pin_held(rows[f]);
      }
      Product::begin();
#pragma unroll
      for (int f = 0; f < kSize; ++f) multiply(kFirst + f, rows[f]);
      Product::commit();
      if (kEnd < kFragments) Product::template await<1>();
    }
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kCount * kPieces; ++i) Product::pin(of[i / kPieces][i % kPieces]);
  }
};

}  // namespace
