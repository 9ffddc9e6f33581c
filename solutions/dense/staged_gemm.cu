// Convolution on Hopper, as an implicit GEMM whose taps share a tile of the source. Either tensor may be in either
// layout. With kFlipped the taps are reversed and the weights' axes exchanged: an input gradient of stride 1.
//
// A block loops over items (a tile of cells, kColumns channels). A stage holds one slab of the source's channels at the
// points that one group of taps reaches, and those taps' weights. Groups that reach only padding are skipped.
//
// A row of the product is a run of kRun adjacent cells along w, each with sums of its own. Rows come into registers
// with `ldmatrix`, once for all the cells and taps along w that meet at a point.
//
// Wide layers are bound by the tensor cores, and narrow ones by memory or by shared memory.
#include "dense/staged_tile.cuh"

namespace {

using Points = Tile<Rows>;

// Depth runs over lines: a row of taps in one chunk of channels. A product takes two.
constexpr int kLines = D::kTaps * H::kTaps * Rows::kChunks, kSteps = ceil_div(kLines, 2);
constexpr int kSlabs = ceil_div(Rows::kChannels, Rows::kChunks* kChunk),
              kColumnBlocks = ceil_div(kTargetChannels, kColumns);
constexpr int kWeightVectors = kSteps * W::kTaps * 2 * kColumns;
constexpr int kRowRuns = W::kCells / kRun, kRuns = D::kCells * H::kCells * kRowRuns;
static_assert(kWeightVectors + Rows::kSize <= kStageVectors && kRuns <= 64 * kConsumers);
static_assert(Rows::kInterleave == kRun * W::kCellPitch);

constexpr int kTapRows = 2 * kSteps / Rows::kChunks;

// Lays the weights out as the stages hold them: [group][column block][tap group][slab][step][kw][line][column].
// Adjacent threads take adjacent taps, as they lie in the weights.
__global__ void __launch_bounds__(128) pack_stages(const T* weight, Extent stride, uint4* packed, int vectors) {
  release_dependents();
  unsigned rest = blockIdx.x * 128 + threadIdx.x;
  if (rest >= vectors) return;
  const auto peel = [&](unsigned size) {
    const int part = rest % size;
    rest /= size;
    return part;
  };
  const int jw = peel(W::kTaps), row = peel(kTapRows), tap_group = peel(kTapGroups), column = peel(kColumns);
  const int chunk = peel(Rows::kChunks), slab = peel(kSlabs), pass = rest;
  const int target = peel(kColumnBlocks) * kColumns + channel_of<kTargetLast ? kStore : 1>(column), group = rest;
  const Place taps = Place::of_tap_group(tap_group);
  const int kd = tap_of<D>(taps.d, row / H::kTaps), kh = tap_of<H>(taps.h, row % H::kTaps), kw = tap_of<W>(taps.w, jw);
  const bool exists =
      row < D::kTaps * H::kTaps && kd < D::kSize && kh < H::kSize && kw < W::kSize && target < kTargetChannels;
  const Extent tap =
      kFlipped ? Extent{0, 0, D::kSize - 1 - kd, H::kSize - 1 - kh, W::kSize - 1 - kw} : Extent{0, 0, kd, kh, kw};
  constexpr int kOwnSources = Rows::kChannels / kMerge, kOwnTargets = kTargetChannels / kMerge;

  Packed<T, kChunk> vector;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    vector.word[word] = depth_word<T>([&](int i) {
      const int source = (slab * Rows::kChunks + chunk) * kChunk + word * kChunk / 4 + i;
      const int64_t at = kFlipped ? (group * Rows::kChannels + source) * stride.n + target % kOwnTargets * stride.c
                                  : (group * kTargetChannels + target) * stride.n + source % kOwnSources * stride.c;
      const bool real = exists && source / kOwnSources == target / kOwnTargets;
      return real ? Packed<T, 1>::load(weight + at + offset_of(tap, stride)) : Packed<T, 1>{};
    });
  const int line = row * Rows::kChunks + chunk, stage = (pass * kTapGroups + tap_group) * kSlabs + slab;
  vector.store(reinterpret_cast<T*>(packed + stage * kWeightVectors +
                                    ((line / 2 * W::kTaps + jw) * 2 + line % 2) * kColumns + column));
}

struct Params {
  Source source;
  const uint4* packed;
  const T* bias;
  T* target;
  Image out;
  int64_t out_stride_c;
  int items;
  Divisor groups, tiles_d, tiles_h, tiles_w;
};

struct Item {
  int n, group, column_block;
  Place cell;

  __device__ Item(const Params& p, int index)
      : n(unsigned(index) / kColumnBlocks), column_block(unsigned(index) % kColumnBlocks) {
    group = p.groups.peel(n);
    cell.w = first_cell<W>(p.tiles_w.peel(n));
    cell.h = first_cell<H>(p.tiles_h.peel(n));
    cell.d = first_cell<D>(p.tiles_d.peel(n));
  }

  // Calls `visit(tap group, slab, first point)` for each of its stages.
  template <class Visit>
  __device__ __forceinline__ void each_stage(const Image& image, Visit visit) const {
#pragma unroll 1
    for (int taps = 0; taps < kTapGroups; ++taps) {
      const Place at = first_point(cell, Place::of_tap_group(taps));
      const bool reaches = at.d < image.d && at.d + (Rows::kPlanes - 1) * Rows::kStepD >= 0 && at.h < image.h &&
                           at.h + (Rows::kRows - 1) * Rows::kStepH >= 0 && at.w < image.w &&
                           at.w + (Rows::kPoints - 1) * Rows::kStepW >= 0;
      if (kTapGroups > 1 && !reaches) continue;
#pragma unroll 1
      for (int slab = 0; slab < kSlabs; ++slab) visit(taps, slab, at);
    }
  }
};

__device__ __forceinline__ void load(const Params& p, Ring& ring) {
  for (int index = blockIdx.x; index < p.items; index += gridDim.x) {
    const Item item(p, index);
    item.each_stage(p.source.image, [&](int taps, int slab, Place at) {
      if (ring.is_own_turn()) {
        Points(p.source, item.n, item.group, slab, at).load(ring.stage() + kWeightVectors, [&] {
          ring.await_empty();
          if (Ring::team_thread() > 0) return;
          const int stage = ((item.group * kColumnBlocks + item.column_block) * kTapGroups + taps) * kSlabs + slab;
          await_predecessor();
          ring.full().arrive_after_copy(ring.stage(), p.packed + stage * kWeightVectors, kWeightVectors);
        });
        Rows::kAsynchronous ? ring.full().arrive_after_copies() : ring.publish();
      }
      ring.advance();
    });
  }
  await_copies();
  await_predecessor();
}

// In cells of the tile.
__device__ Place place_of(unsigned run) {
  return {int(run / (kRowRuns * H::kCells)), int(run / kRowRuns % H::kCells), int(run % kRowRuns * kRun)};
}

__device__ constexpr int line_offset(int line) {
  const int real = line < kLines ? line : kLines - 1, row = real / Rows::kChunks;  // An odd line out meets zeros.
  return Points::at(real % Rows::kChunks, row / H::kTaps * D::kTapPitch, row % H::kTaps * H::kTapPitch, 0);
}

__device__ __forceinline__ void store(const Params& p, const Item& item, Sums<kRun>& sums) {
  const int first = item.column_block * kColumns;
  T* image = p.target + item.n * p.out.stride_n + (item.group * kTargetChannels + first) * p.out_stride_c;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int run = threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
    const Place own = place_of(run);
    const Reach at = p.out.reach(item.cell.d + own.d * D::kLattice, item.cell.h + own.h * H::kLattice,
                                 item.cell.w + own.w * W::kLattice);
    if (run >= kRuns || at.d >= p.out.d || at.h >= p.out.h) continue;
    // A vector lies along the channels, or along w.
#pragma unroll
    for (int i = 0; i < kRun; i += kTargetLast ? 1 : kStore) {
      if (at.w + i * W::kLattice >= p.out.w) continue;
      T* to = image + (at.offset + i * W::kLattice * (kTargetLast ? p.out.stride_w : 1));
#pragma unroll
      for (int j = 0; j < kColumns / 4; j += kTargetLast ? kStore : 1) {
        float values[kStore];
#pragma unroll
        for (int e = 0; e < kStore; ++e) values[e] = sums.at(i + e * !kTargetLast, half, j + e * kTargetLast);
        const int channel = channel_of<kTargetLast ? kStore : 1>(sums.column(j));
        if (kTargetChannels % kColumns == 0 || first + channel < kTargetChannels)
          Packed<T, kStore>::round(values).store(to + channel * (kTargetLast ? 1 : p.out_stride_c));
      }
    }
  }
}

__device__ __forceinline__ void multiply(const Params& p, Ring& ring) {
  const Place own = place_of(min(int(threadIdx.x / 32 * 16 + threadIdx.x % 16), kRuns - 1));
  const int own_row =
      kWeightVectors + Points::at(0, own.d * D::kCellPitch, own.h * H::kCellPitch, own.w * W::kCellPitch);
  const int second = threadIdx.x % 32 / 16;
  for (int index = blockIdx.x; index < p.items; index += gridDim.x) {
    const Item item(p, index);
    Sums<kRun> sums;
#pragma unroll
    for (int j = 0; j < kColumns / 4; ++j) {
      const int channel = item.column_block * kColumns + channel_of<kTargetLast ? kStore : 1>(sums.column(j));
      const bool real = p.bias && (kTargetChannels % kColumns == 0 || channel < kTargetChannels);
      const float bias = real ? widen(p.bias[item.group * kTargetChannels + channel]) : 0.f;
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) sums.at(i / 2, i % 2, j) = bias;
    }
    item.each_stage(p.source.image, [&](int, int, Place) {
      ring.await_full();
      const uint4* stage = ring.stage();
      const auto load_rows = [&](int f, uint32_t (&rows)[4]) KG_INLINE {
        const int line = f / kUsedPoints * 2,
                  offset = line_offset(line) + Points::at(0, 0, 0, used_point(f % kUsedPoints));
        load_matrices(rows, stage + own_row + second * (line_offset(line + 1) - line_offset(line)) + offset);
      };
      sums.template each_fragment<kSteps * kUsedPoints>(load_rows, [&](int f, const uint32_t (&rows)[4]) KG_INLINE {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const int reach = used_point(f % kUsedPoints) - i * W::kCellPitch, jw = reach / W::kTapPitch;
          if (reach >= 0 && reach % W::kTapPitch == 0 && jw < W::kTaps)
            sums.template add<false>(i, rows,
                                     Operand<8, kColumns>{stage + (f / kUsedPoints * W::kTaps + jw) * 2 * kColumns});
        }
      });
      ring.release();
      ring.advance();
    });
    store(p, item, sums);
  }
}

__global__ void __launch_bounds__(kThreads, 1) staged_gemm(const Params p) {
  extern __shared__ uint4 shared[];
  Ring ring(shared, 1 + (Rows::kAsynchronous ? kTeamThreads : kTeamThreads / 32));
  if (Ring::warpgroup() >= kConsumers) {
    keep_registers<kLoaderRegisters>();
    load(p, ring);
  } else {
    keep_registers<kConsumerRegisters>();
    multiply(p, ring);
  }
}

struct Settings {
  Extent weight_stride;
  int64_t groups, tiles_d, tiles_h, tiles_w, blocks;
};

}  // namespace

KG_LAUNCHER launch(const Call* call, const Settings* s, const T* source, const T* weight, const T* bias, T* target,
                   uint4* packed, cudaStream_t stream) {
  const int passes = s->groups * kColumnBlocks, vectors = passes * kTapGroups * kSlabs * kWeightVectors;
  const Params params{Source(source, call->in),
                      packed,
                      bias,
                      target,
                      Image(call->out),
                      call->out.stride.c,
                      int(call->in.size.n * s->tiles_d * s->tiles_h * s->tiles_w * passes),
                      Divisor(s->groups),
                      Divisor(s->tiles_d),
                      Divisor(s->tiles_h),
                      Divisor(s->tiles_w)};
  allow_shared(staged_gemm, kSharedBytes);
  pack_stages<<<ceil_div(vectors, 128), 128, 0, stream>>>(weight, s->weight_stride, packed, vectors);
  launch_dependent<true>(staged_gemm, s->blocks, kThreads, kSharedBytes, stream, params);
  return launch_error();
}
