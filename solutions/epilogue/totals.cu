// Joins the partial results of some totals of one kind into fewer, in a fixed order. Both tensors are samples by
// channels by the words of their partial results. For a total across channels, the positions take the channels' place.
//
// A block takes kChannels channels and one piece of the partial results, and kLanes of its threads share a channel.
// Adjacent threads take whichever lie closer together. It is bound by the latency of its loads, so kBatch partial
// results are loaded together.

using plan::kBatch;                     // Partial results that a thread loads together.
using plan::kChannelsLast;              // Whether the channels of a partial result lie side by side.
using plan::kCount;                     // The totals.
using plan::kKind;                      // The reduction, by its place in TOTAL_WORDS of chain.py.
using plan::kThreads, plan::kChannels;  // Of a block.

#include "epilogue/reductions.cuh"

namespace {

using Kind =
    std::conditional_t<kKind == 0, OfSum,
                       std::conditional_t<kKind == 1, OfMax, std::conditional_t<kKind == 2, OfMin, OfMoments>>>;
constexpr int kWords = Total<Kind>::kWords, kLanes = kThreads / kChannels;

// An index into a kernel's parameters would copy them to local memory.
template <class Address>
__device__ __forceinline__ Address pick(const Address (&addresses)[kCount], unsigned index) {
  Address found = addresses[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) found = index == i ? addresses[i] : found;
  return found;
}

// They follow the operands in the caller's memory.
struct Addresses {
  const float* source[kCount];
  float* target[kCount];
};

__global__ void __launch_bounds__(kThreads) join_totals(const Addresses of, Tensor in, Tensor out) {
  __shared__ float joined[kLanes][kChannels][kWords];
  const unsigned block = blockIdx.x / kCount;
  const float* const source = pick(of.source, blockIdx.x % kCount);
  float* const target = pick(of.target, blockIdx.x % kCount);
  const int own = kChannelsLast ? threadIdx.x % kChannels : threadIdx.x / kLanes;
  const int lane = kChannelsLast ? threadIdx.x / kChannels : threadIdx.x % kLanes;
  const int parts = in.size.w / kWords, pieces = out.size.w / kWords, blocks = ceil_div(in.size.c, kChannels);
  const int piece = block % pieces, c = block / pieces % blocks * kChannels + own;
  const int64_t n = block / pieces / blocks;

  Total<Kind> total;
  const int apart = pieces * kLanes;
  for (int first = piece * kLanes + lane; first < (c < in.size.c ? parts : 0); first += kBatch * apart) {
    float words[kBatch][kWords];
#pragma unroll
    for (int i = 0; i < kBatch * kWords; ++i) {
      const int part = min(first + i / kWords * apart, parts - 1);
      words[i / kWords][i % kWords] =
          source[n * in.stride.n + c * in.stride.c + (part * kWords + i % kWords) * in.stride.w];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * apart < parts) total.join(words[i]);
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < (lane >= half && lane < 2 * half ? kWords : 0); ++i) joined[lane][own][i] = total.words[i];
    __syncthreads();
    if (lane < half) total.join(joined[lane + half][own]);
  }
  if (lane > 0 || c >= in.size.c) return;
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    target[n * out.stride.n + c * out.stride.c + (piece * kWords + i) * out.stride.w] = total.words[i];
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const void*, const Operands* o, cudaStream_t stream) {
  const Extent size = call->target.size;
  start<join_totals>(kCount * size.n * ceil_div(size.c, kChannels) * (size.w / kWords), kThreads, 0, stream,
                     *reinterpret_cast<const Addresses*>(o + 1), call->source, call->target);
  return launch_error();
}
