// Runs a chain that reads and writes all its tensors itself, in either layout. It is bound by memory.
//
// A block takes some channels and a piece of the positions of one sample. A thread keeps its channels and walks over
// that piece, so what varies by channel alone stays in its registers, and so do its totals. Adjacent threads take
// adjacent vectors. The last block comes first, since L2 still holds what the kernel before this one ended with.
#include "kernels/primitives/pass.cuh"

using plan::kBatch;         // Vectors that a thread loads together.
using plan::kChannelsLast;  // Whether a vector lies along the channels.
using plan::kMostThreads;   // Of a block.
using plan::kPrefetches;    // Whether it has the next batch brought into L2 meanwhile.
using plan::kVector;        // Its elements.

#include "epilogue/visitor.cuh"
#ifdef KG_RESAMPLES
#include "kernels/elementwise/resampling.cuh"
#endif

namespace {

constexpr int kChannels = kChannelsLast ? kVector : 1, kInRow = kChannelsLast ? 1 : kVector;
using Shape = TileShape<kBatch * kInRow, kChannels, false, kInRow, kChannels>;
using Totals = Running<Fused, kChannels, kMostThreads>;

struct Walk {
  int64_t across, along;  // The threads of a block that have other channels, and other positions.
  int64_t piece;          // Positions.
};

struct Params {
  Visitor visitor;
  int channels, positions, across, along, piece;
  Divisor closest, channel_blocks, pieces;
#ifdef KG_RESAMPLES
  Resampler<kChannels> resampler;
#endif
};

__global__ void __launch_bounds__(kMostThreads, 2) elementwise_walk(const Params p) {
  int n = gridDim.x - 1 - blockIdx.x, outer = threadIdx.x;
  const int earlier = (kChannelsLast ? p.channel_blocks : p.pieces).peel(n);
  const int later = (kChannelsLast ? p.pieces : p.channel_blocks).peel(n), inner = p.closest.peel(outer);
  const int piece = kChannelsLast ? later : earlier, first = (kChannelsLast ? earlier : later) * p.across * kChannels;
  const Crew crew{p.across,         p.along,        kChannelsLast ? inner : outer, kChannelsLast ? outer : inner,
                  int(threadIdx.x), int(blockDim.x)};
  const int c = first + crew.own * kChannels, step = p.along * kInRow, start = piece * p.piece;
  const int length = c < p.channels ? min(p.positions - start, p.piece) : 0;

  const auto cell_from = [&](int done, int i) KG_INLINE {
    const int own = done + i / kInRow * step;
    return Cell{n, start + (own < length ? own : done) + i % kInRow, own < length || i < kInRow};
  };

  Totals totals;
#pragma unroll 1
  for (int done = crew.lane * kInRow; done < length; done += kBatch * step) {
    const auto cell = [&](int i) KG_INLINE { return cell_from(done, i); };
    float values[Shape::kCells][kChannels] = {};
#ifdef KG_RESAMPLES
#pragma unroll
    for (int i = 0; i < Shape::kCells; ++i)
      p.resampler.make(values[i], n, c, cell(i - i % kInRow).position, i % kInRow);
#endif
    const auto channel = [&](int j) KG_INLINE { return Channel{c + j, true}; };
    const auto at = [&](int i, int j) KG_INLINE -> float& { return values[i][j]; };
    if (const int next = done + kBatch * step; kPrefetches && next < length)
      p.visitor.visit<Shape, Moment::kAhead>([&](int i) KG_INLINE { return cell_from(next, i); }, channel, at, &totals);
    p.visitor.visit<Shape>(cell, channel, at, &totals);
  }
  if constexpr (Fused::kTotals > 0) {
    __shared__ float room[Totals::kRoomWords];
    totals.close(p.visitor.further.tensors, {n, piece}, first, min(p.channels - first, p.across * kChannels), crew,
                 room, [] { __syncthreads(); });
  }
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const Walk* s, const Operands* o, cudaStream_t stream) {
  const Extent size = call->target.size;
  const int positions = size.d * size.h * size.w;
  const int channel_blocks = ceil_div(size.c, s->across * kChannels), pieces = ceil_div(positions, s->piece);
  Params params{Visitor::of(call, o),
                int(size.c),
                positions,
                int(s->across),
                int(s->along),
                int(s->piece),
                Divisor(kChannelsLast ? s->across : s->along),
                Divisor(channel_blocks),
                Divisor(pieces)};
#ifdef KG_RESAMPLES
  params.resampler = Resampler<kChannels>::of(call, o);
#endif
  start<elementwise_walk>(size.n * channel_blocks * pieces, s->across * s->along, 0, stream, params);
  return launch_error();
}
