// Convolution as an implicit GEMM whose taps share a tile of the source. Either tensor may be in either
// layout. With kScatters the taps are reversed and the weights' axes exchanged: an input gradient of stride 1.
//
// A block loops over items (a tile of cells, kColumns channels). A stage holds one slab of the source's channels at the
// points that one group of taps reaches, and those taps' weights. Groups that reach only padding are skipped.
// With kSplits, each item has a cluster of its own, whose blocks take a share of the slabs each.
//
// A row of the product is a run of kRun adjacent cells, each with sums of its own. It lies along w, so that a thread
// can store vectors in channels first, or with kRunsDown along h. Rows come into registers with `ldmatrix`, once for
// all the cells and taps of that axis which meet at a point. A `wgmma` takes as long for 8 columns as for 32, so with
// kNarrow the products are `mma.sync`, as they always are on other GPUs.
//
// Wide layers are bound by the tensor cores, and narrow ones by memory or by shared memory.
#include "kernels/primitives/pass.cuh"

// The tile and the taps along each axis, from `Cut.constants` of cuts.py.
using plan::D, plan::H, plan::W;
// Groups that are treated as one.
using plan::kMerge;
// Such a group's channels, and the source's pitch.
using plan::kSourceChannels, plan::kTargetChannels, plan::kSourcePitch;
// A thread's adjacent cells, and whether they lie along h.
using plan::kRun, plan::kRunsDown;
// The points of the source that a run reads.
using plan::kUsedPoints, plan::used_point;
// Whether the products are `mma.sync`.
using plan::kNarrow;
// Whether a first kernel lays the weights out.
using plan::kPacks;
// With KG_MAPS: what comes through a tensor map.
using plan::kMapsSource, plan::kMapsFilters;
// The blocks of a cluster, which share the slabs of one item.
using plan::kSplits;
// The target's layout, and the elements of one store.
using plan::kTargetLast, plan::kStore;
// The buffer of a warp whose stores pass through shared memory, or 0.
using plan::kRelayWords;
// A pool within a thread's own sums.
using plan::kPoolH, plan::kPoolW;
// The windows of a pool across the block.
using plan::PoolD, plan::PoolH, plan::PoolW, plan::kPoolOverhangs;
// Its buffer, and the parts into which each window is cut.
using plan::kPoolVectors, plan::kPoolShares;
// With KG_TRAYS: the size of a tray, the rows that its crew takes together, and whether that crew works apart.
using plan::kTrayVectors, plan::kTrayBatch, plan::kApart;
// The operands that such a crew copies into its queue, and the batches of rows that the queue holds.
using plan::kQueued, plan::kQueueDepth;
// Whether its totals then run on through all the items of the block.
using plan::kPersists;
// The registers of a loader beside such a crew.
using plan::kCopierRegisters;
// The shared memory behind the ring.
using plan::kSpareBytes;

#include "kernels/dense/staged/loaders.cuh"
#include "kernels/dense/staged/outputs.cuh"
#include "kernels/primitives/cluster.cuh"
#ifdef KG_TRAYS
#include "kernels/dense/staged/trays.cuh"
#endif

namespace {

constexpr int kMostUnrolled = 2560;  // Columns of all the products with `mma.sync` in a stage.

static_assert(kWeightVectors + Rows::kSize <= kStageVectors && kRuns <= 64 * kConsumers && kTapGroups <= 32);
static_assert(Rows::kInterleave == kRunW * W::kCellPitch);

__device__ constexpr int point_offset(int chunk, int plane, int beside, int along) {
  return kRunsDown ? Points::at(chunk, plane, along, beside) : Points::at(chunk, plane, beside, along);
}

__device__ constexpr int line_offset(unsigned line) {
  const unsigned real = line < kLines ? line : kLines - 1, row = real / Rows::kChunks;  // An odd line out meets zeros.
  return point_offset(real % Rows::kChunks, row / Beside::kTaps * D::kTapPitch, row % Beside::kTaps * Beside::kTapPitch,
                      0);
}

// The tap through which cell `i` of a run meets the `f`th of the points that are used, or -1.
__device__ constexpr int tap_between(int i, int f) {
  const int reach = used_point(f) - i * Along::kCellPitch;
  return reach >= 0 && reach % Along::kTapPitch == 0 && reach / Along::kTapPitch < Along::kTaps
             ? reach / Along::kTapPitch
             : -1;
}

// The first tap through which any cell of a run meets that point.
__device__ __forceinline__ int first_tap_at(int f) {
  int first = -1;
#pragma unroll
  for (int i = 0; i < kRun; ++i) first = tap_between(i, f) < 0 ? first : tap_between(i, f);
  return first;
}

// Adds one stage. `own_row` is where the lane's run starts in it.
template <int kColumns>
__device__ __forceinline__ void add(const uint4* stage, int own_row, Sums<kRun>& sums) {
  const int lane = threadIdx.x % 32;
  const auto weights = [&](int step, int j) { return filters_in(stage, step, j); };
  const auto load_rows = [&](int step, int f, uint32_t (&rows)[4]) KG_INLINE {
    const int first = line_offset(2 * step), line = first + lane / 16 * (line_offset(2 * step + 1) - first);
    const uint4* const own = Points::find(stage, own_row + line + point_offset(0, 0, 0, used_point(f)));
    // The zero weights of an odd line out would make NaN of an infinity, so it reads those zeros as its values too.
    // Clearing its registers would make ptxas wait for each `wgmma`.
    load_matrices(rows, kLines % 2 && step == kSteps - 1 && lane >= 16 ? weights(kSteps - 1, 0).at(0, 1) : own);
  };
  if constexpr (kNarrow) {
#pragma unroll 1
    for (int turn = 0; turn < kSteps; ++turn) {
      const int step = forget_value(turn);
      uint32_t columns[Along::kTaps][kColumns / 4], rows[kUsedPoints][4];
#pragma unroll
      for (int j = 0; j < Along::kTaps; ++j)
        load_matrices(columns[j], weights(step, j).at(lane / 16 * 8 % kColumns + lane % 8, lane / 8 % 2));
#pragma unroll
      for (int f = 0; f < kUsedPoints; ++f) load_rows(step, f, rows[f]);
#pragma unroll
      for (int f = 0; f < kUsedPoints; ++f) {
        round_fragment(rows[f]);
#pragma unroll
        for (int i = 0; i < kRun; ++i)
#pragma unroll
          for (int piece = 0; piece < kColumns / 8; ++piece)
            if (const int j = tap_between(i, f); j >= 0)
              mma<T>(sums.of[i][0] + 4 * piece, rows[f], columns[j] + 2 * piece);
      }
    }
  } else if constexpr (!kHasWgmma) {
    constexpr int kTogether = kSteps * Along::kTaps * kRun * kColumns <= kMostUnrolled ? kSteps : 1;
#pragma unroll kTogether
    for (int turn = 0; turn < kSteps; ++turn) {
      const int step = kTogether < kSteps ? forget_value(turn) : turn;
      uint32_t rows[kUsedPoints][4];
#pragma unroll
      for (int j = 0; j < Along::kTaps; ++j) {
        const uint32_t* met[kRun];
#pragma unroll
        for (int f = 0; f < kUsedPoints; ++f) {
          if (first_tap_at(f) == j) load_rows(step, f, rows[f]), round_fragment(rows[f]);
#pragma unroll
          for (int i = 0; i < kRun; ++i)
            if (tap_between(i, f) == j) met[i] = rows[f];
        }
        sums.template add_to_all<false>([&](int i) KG_INLINE { return met[i]; }, weights(step, j));
      }
    }
  } else {
    sums.template each_fragment<kSteps * kUsedPoints>(
        [&](int f, uint32_t (&rows)[4]) KG_INLINE { load_rows(f / kUsedPoints, f % kUsedPoints, rows); },
        [&](int f, const uint32_t (&rows)[4]) KG_INLINE {
#pragma unroll
          for (int i = 0; i < kRun; ++i)
            if (const int j = tap_between(i, f % kUsedPoints); j >= 0)
              sums.template add<false>(i, rows, weights(f / kUsedPoints, j));
        });
  }
}

__device__ __forceinline__ void multiply(const Params& p, Ring& ring, uint4* shared) {
  uint4* const spare = shared + kSharedBytes / 16;
  float* const buffer = reinterpret_cast<float*>(spare) + threadIdx.x / 32 * kRelayWords;
  const Place own = place_of(nearest_run(threadIdx.x / 32 * 16 + threadIdx.x % 16));
  const int own_row =
      kWeightVectors + Points::at(0, own.d * D::kCellPitch, own.h * H::kCellPitch, own.w * W::kCellPitch);
  uint32_t parity = 0;
  for (int index = blockIdx.x / kSplits; index < p.items; index += gridDim.x, parity ^= 1) {
    const Item item(p, index);
    Sums<kRun> sums;
    if constexpr (Fused::kPrefetches && !kQueued) visit<Moment::kAhead>(p, index, Item(p, forget_value(index)), sums);
#pragma unroll
    for (int j = 0; j < kColumns / 4; ++j) {
      const int channel = item.column_block * kColumns + channel_of<kTargetLast ? kStore : 1>(sums.column(j));
      const bool real = kTargetChannels % kColumns == 0 || channel < kTargetChannels;
      const float bias = p.visitor.start<kTargetChannels>(item.group, channel, real && blockIdx.x % kSplits == 0);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) sums.at(i / 2, i % 2, j) = bias;
    }
    item.each_stage(p.source.image, [&](int, int) {
      ring.await_full();
      if constexpr (kCopiesFilters && !kNarrow) ProductOf<8>::publish();
      add<kColumns>(ring.stage(), own_row, sums);
      ring.release();
      ring.advance();
    });
    if constexpr (kSplits > 1)
      if (!sum_over_cluster<kSplits, 4 * kConsumers>(reinterpret_cast<float (&)[kRun * kColumns / 2]>(sums), shared))
        return;
#ifdef KG_TRAYS
    const Tray tray(spare, threadIdx.x / 128);
    visit<Moment::kLeaving>(p, index, item, sums);
    tray.fill(p, index, sums, parity);
    if (Walker walker; !kApart) tray.finish(p, {index, int(threadIdx.x / 128)}, parity, walker);
#else
    run_chains(p, index, item, sums, spare);
    if constexpr (!Fused::kStores) {
      continue;
    } else if constexpr (kPoolVectors > 0) {
      store_windows(p, item, sums);
    } else if constexpr (!kRelayWords) {
      store(p, item, sums);
    } else if constexpr (kTargetLast) {
      relay_last(p, item, sums, buffer);
    } else {
      relay(p, item, sums, buffer);
    }
#endif
  }
}

__global__ void __launch_bounds__(kThreads, 1) staged_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint4 shared[];
  uint4* const spare = shared + kSharedBytes / 16;
  if (kPoolVectors && threadIdx.x == 0) reinterpret_cast<Barrier*>(spare)->reset(128 * kConsumers);
#ifdef KG_TRAYS
  if (threadIdx.x < kConsumers) Tray(spare, threadIdx.x).reset();
#endif
  Barrier* const landed = reinterpret_cast<Barrier*>(spare + kSpareBytes / 16) - kStages;
  prepare_loads(p, landed);
  if (kStartsEarly) release_dependents();
  Ring ring(shared, kArrivals);
  if (kStartsEarly) await_predecessor();
  if (kApart && Ring::warpgroup() == 3) {
#ifdef KG_TRAYS
    keep_registers<2 * kLoaderRegisters - kCopierRegisters>();
    walk_trays(p, spare);
#endif
  } else if (Ring::warpgroup() >= kConsumers) {
    keep_registers<kApart ? kCopierRegisters : kLoaderRegisters>();
    load(p, ring, landed);
    attend_sum<kSplits>();
  } else {
    keep_registers<kConsumerRegisters>();
    multiply(p, ring, shared);
  }
}

struct Settings {
  Extent weight_stride;
  int64_t groups, tiles_d, tiles_h, tiles_w, blocks;
};

}  // namespace

KG_LAUNCHER launch(const Call* call, const Settings* s, const Operands* o, cudaStream_t stream) {
  uint4* const packed = static_cast<uint4*>(o->scratch);
  const int passes = s->groups * kColumnBlocks, vectors = passes * kTapGroups * kSlabs * kWeightVectors;
  Params params{Source(o->source, call->source),
                kPacks ? packed : reinterpret_cast<const uint4*>(o->weight),
                Visitor::of(call, o),
                o->target,
                Image(call->target),
                call->target.stride.c,
                int(call->source.size.n * s->tiles_d * s->tiles_h * s->tiles_w * passes),
                Divisor(s->groups),
                Divisor(s->tiles_d),
                Divisor(s->tiles_h),
                Divisor(s->tiles_w)};
#ifdef KG_MAPS
  if (!describe_maps(params, call, o)) return "the driver refused a tensor map";
#endif
  if constexpr (kPacks)
    start<pack_stages, kStartsEarly>(ceil_div(vectors, 128), 128, 0, stream, o->weight, s->weight_stride, packed,
                                     vectors);
  start<staged_gemm, (kPacks && kOverlapsLaunches) || kStartsEarly, kSplits>(
      s->blocks, kThreads, kSharedBytes + kSpareBytes, stream, params);
  return launch_error();
}
