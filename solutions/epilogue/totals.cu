// Joins the partial results of some totals of one kind into fewer, in a fixed order. Both tensors are samples by
// channels by the words of their partial results. For a total across channels, the positions take the channels' place.
// A fused build stores no words, and runs a chain on them instead, such as the one that makes a norm's scale.
//
// A block takes kChannels channels and one piece of the partial results, and kLanes of its threads share a channel.
// Adjacent threads take whichever lie closer together. It is bound by the latency of its loads, so kBatch partial
// results of every total are loaded together.

using plan::kBatch;                     // Partial results of one total that a thread loads together.
using plan::kChannelsLast;              // Whether the channels of a partial result lie side by side.
using plan::kCount;                     // The totals.
using plan::kGroup;                     // Channels that the chain sees as one position's, or 0 for all.
using plan::kKind;                      // The reduction, by its place in TOTAL_WORDS of chain.py.
using plan::kThreads, plan::kChannels;  // Of a block.

#include "epilogue/reductions.cuh"

namespace {

using Kind =
    std::conditional_t<kKind == 0, OfSum,
                       std::conditional_t<kKind == 1, OfMax, std::conditional_t<kKind == 2, OfMin, OfMoments>>>;
constexpr int kWords = Total<Kind>::kWords, kLanes = kThreads / kChannels;

// They follow the operands in the caller's memory.
struct Addresses {
  const float* source[kCount];
#ifdef KG_FUSED
  Strided tensors[Fused::kTensors];
#else
  float* target[kCount];
#endif
};

__device__ __forceinline__ int own_channel() { return kChannelsLast ? threadIdx.x % kChannels : threadIdx.x / kLanes; }
__device__ __forceinline__ int own_lane() { return kChannelsLast ? threadIdx.x / kChannels : threadIdx.x % kLanes; }

#ifdef KG_FUSED
// The first lanes of a group's channels. A block holds whole groups, and all of its threads must call `join`.
struct Group {
  static constexpr int kSize = kGroup + !kGroup;

  static __device__ __forceinline__ bool is_first() { return own_channel() % kSize == 0; }

  template <class Reduction>
  static __device__ __forceinline__ void join(float (&values)[1]) {
    __shared__ float shown[kChannels];
    if (own_lane() == 0) shown[own_channel()] = values[0];
    __syncthreads();
    if (own_lane() == 0) {
      const float* const own = shown + own_channel() / kSize * kSize;
      values[0] = own[0];
#pragma unroll
      for (int i = 1; i < kSize; ++i) values[0] = Reduction::join(values[0], own[i]);
    }
    __syncthreads();
  }
};

// A thread that is not `real` stores nothing, and needs a channel that exists.
template <Moment kMoment>
__device__ __forceinline__ void run_finish(const Addresses& of, int n, int c, const Total<Kind> (&totals)[kCount],
                                           bool real = true) {
  float unused = 0;
  const auto cell = [&](int) { return Cell{n, kGroup ? c / Group::kSize : 0, real}; };
  const auto channel = [&](int) { return Channel{kGroup ? c % Group::kSize : c, true}; };
  const auto at = [&](int, int) -> float& { return unused; };
  const auto word = [&](int i) KG_INLINE { return totals[i / kWords].words[i % kWords]; };
  using Tile = SumTile<TileShape<1, 1, false, 1, 1, Group>, decltype(channel), decltype(at), decltype(word)>;
  Fused::run<kMoment>(Tile(cell, channel, at, word), of.tensors);
}
#endif

__global__ void __launch_bounds__(kThreads) join_totals(const Addresses of, Tensor in, Tensor out) {
  __shared__ float joined[kCount][kLanes][kChannels][kWords];
  const int own = own_channel(), lane = own_lane();
  const int parts = in.size.w / kWords, pieces = out.size.w / kWords, blocks = ceil_div(in.size.c, kChannels);
  const int piece = blockIdx.x % pieces, c = blockIdx.x / pieces % blocks * kChannels + own;
  const int64_t n = blockIdx.x / pieces / blocks;

  Total<Kind> totals[kCount];
#ifdef KG_FUSED
  if (lane == 0 && c < in.size.c) run_finish<Moment::kAhead>(of, n, c, totals);
#endif
  const int apart = pieces * kLanes;
  for (int first = piece * kLanes + lane; first < (c < in.size.c ? parts : 0); first += kBatch * apart) {
    float words[kCount][kBatch][kWords];
#pragma unroll
    for (int i = 0; i < kBatch * kWords; ++i) {
      const int part = min(first + i / kWords * apart, parts - 1);
      const int64_t offset = n * in.stride.n + c * in.stride.c + (part * kWords + i % kWords) * in.stride.w;
#pragma unroll
      for (int k = 0; k < kCount; ++k) words[k][i / kWords][i % kWords] = of.source[k][offset];
    }
#pragma unroll
    for (int i = 0; i < kBatch * kCount; ++i)
      if (first + i / kCount * apart < parts) totals[i % kCount].join(words[i % kCount][i / kCount]);
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < (lane >= half && lane < 2 * half ? kCount * kWords : 0); ++i)
      joined[i / kWords][lane][own][i % kWords] = totals[i / kWords].words[i % kWords];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < (lane < half ? kCount : 0); ++k) totals[k].join(joined[k][lane + half][own]);
  }
  const bool real = lane == 0 && c < in.size.c;
  if (!real && !kGroup) return;
#ifdef KG_FUSED
  run_finish<Moment::kSummed>(of, n, real ? c : 0, totals, real);
#else
#pragma unroll
  for (int i = 0; i < kCount * kWords; ++i)
    of.target[i / kWords][n * out.stride.n + c * out.stride.c + (piece * kWords + i % kWords) * out.stride.w] =
        totals[i / kWords].words[i % kWords];
#endif
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const void*, const Operands* o, cudaStream_t stream) {
  const Extent size = call->target.size;
  start<join_totals>(size.n * ceil_div(size.c, kChannels) * (size.w / kWords), kThreads, 0, stream,
                     *reinterpret_cast<const Addresses*>(o + 1), call->source, call->target);
  return launch_error();
}
