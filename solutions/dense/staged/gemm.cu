// Convolution on Hopper, as an implicit GEMM whose taps share a tile of the source. Either tensor may be in either
// layout. With kScatters the taps are reversed and the weights' axes exchanged: an input gradient of stride 1.
//
// A block loops over items (a tile of cells, kColumns channels). A stage holds one slab of the source's channels at the
// points that one group of taps reaches, and those taps' weights. Groups that reach only padding are skipped.
//
// A row of the product is a run of kRun adjacent cells, each with sums of its own. It lies along w, so that a thread
// can store vectors in channels first, or with kRunsDown along h. Rows come into registers with `ldmatrix`, once for
// all the cells and taps of that axis which meet at a point. A `wgmma` takes as long for 8 columns as for 32, so with
// kNarrow the products are `mma.sync`.
//
// Wide layers are bound by the tensor cores, and narrow ones by memory or by shared memory.
#include "dense/merged_weights.cuh"
#include "dense/staged/tile.cuh"
#include "epilogue/visitor.cuh"

namespace {

using Points = Tile<Rows>;
using Along = std::conditional_t<kRunsDown, H, W>;
using Beside = std::conditional_t<kRunsDown, W, H>;
constexpr int kRunH = kRunsDown ? kRun : 1, kRunW = kRunsDown ? 1 : kRun;

// Depth runs over lines: a row of taps along the runs, in one chunk of channels. A product takes two.
constexpr int kLines = D::kTaps * Beside::kTaps * Rows::kChunks, kSteps = ceil_div(kLines, 2);
constexpr int kSlabs = ceil_div(Rows::kChannels, Rows::kChunks* kChunk),
              kColumnBlocks = ceil_div(kTargetChannels, kColumns);
constexpr int kWeightVectors = kSteps * Along::kTaps * 2 * kColumns;
constexpr int kRunsH = H::kCells / kRunH, kRunsW = W::kCells / kRunW, kRuns = D::kCells * kRunsH * kRunsW;
static_assert(kWeightVectors + Rows::kSize <= kStageVectors && kRuns <= 64 * kConsumers && kTapGroups <= 32);
static_assert(Rows::kInterleave == kRunW * W::kCellPitch);

constexpr int kTapRows = 2 * kSteps / Rows::kChunks;

// Lays the weights out as the stages hold them: [group][column block][tap group][slab][step][tap][line][column].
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
  const int j = peel(Along::kTaps), row = peel(kTapRows), tap_group = peel(kTapGroups), column = peel(kColumns);
  const int chunk = peel(Rows::kChunks), slab = peel(kSlabs), pass = rest;
  const int target = peel(kColumnBlocks) * kColumns + channel_of<kTargetLast ? kStore : 1>(column), group = rest;
  const Place taps = Place::of_tap_group(tap_group);
  const int kd = tap_of<D>(taps.d, row / Beside::kTaps), beside = row % Beside::kTaps;
  const int kh = tap_of<H>(taps.h, kRunsDown ? j : beside), kw = tap_of<W>(taps.w, kRunsDown ? beside : j);
  const bool exists =
      row < D::kTaps * Beside::kTaps && kd < D::kSize && kh < H::kSize && kw < W::kSize && target < kTargetChannels;
  const Extent tap =
      kScatters ? Extent{0, 0, D::kSize - 1 - kd, H::kSize - 1 - kh, W::kSize - 1 - kw} : Extent{0, 0, kd, kh, kw};

  Packed<T, kChunk> vector;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    vector.word[word] = depth_word<T>([&](int i) {
      const int source = (slab * Rows::kChunks + chunk) * kChunk + word * kChunk / 4 + i;
      const int64_t at = filter_offset(stride, group, source, target);
      const bool real = exists && are_joined(source, target);
      return real ? Packed<T, 1>::load(weight + at + offset_of(tap, stride)) : Packed<T, 1>{};
    });
  const int line = row * Rows::kChunks + chunk, stage = (pass * kTapGroups + tap_group) * kSlabs + slab;
  vector.store(reinterpret_cast<T*>(packed + stage * kWeightVectors +
                                    ((line / 2 * Along::kTaps + j) * 2 + line % 2) * kColumns + column));
}

struct Params {
  Source source;
  const uint4* packed;
  Visitor visitor;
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

  // A bit for each group of taps along one axis that reaches inside.
  template <class Axis>
  static __device__ __forceinline__ uint32_t reaching(int cell, int span, int extent) {
    uint32_t bits = Axis::kGroups == 1;
#pragma unroll
    for (int group = 0; group < (Axis::kGroups > 1 ? Axis::kGroups : 0); ++group)
      bits |= uint32_t(within(first_point<Axis>(cell, group) + span, extent + span)) << group;
    return bits;
  }

  // Calls `visit(tap group, slab)` for each of its stages. Taps come last, so that they meet each other's slab in L2.
  template <class Visit>
  __device__ __forceinline__ void each_stage(const Image& image, Visit visit) const {
    const uint32_t d = reaching<D>(cell.d, (Rows::kPlanes - 1) * Rows::kStepD, image.d),
                   h = reaching<H>(cell.h, (Rows::kRows - 1) * Rows::kStepH, image.h),
                   w = reaching<W>(cell.w, (Rows::kPoints - 1) * Rows::kStepW, image.w);
    uint32_t groups = 0;
#pragma unroll
    for (int taps = 0; taps < kTapGroups; ++taps) {
      const Place own = Place::of_tap_group(taps);
      groups |= (d >> own.d & h >> own.h & w >> own.w & 1) << taps;
    }
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab)
#pragma unroll 1
      for (uint32_t left = groups; left; left &= left - 1) visit(__ffs(left) - 1, slab);
  }
};

__device__ __forceinline__ void load(const Params& p, Ring& ring) {
  for (int index = blockIdx.x; index < p.items; index += gridDim.x) {
    const Item item(p, index);
    item.each_stage(p.source.image, [&](int taps, int slab) {
      if (ring.is_own_turn()) {
        const Place at = first_point(item.cell, Place::of_tap_group(taps));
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
  return {int(run / (kRunsW * kRunsH)), int(run / kRunsW % kRunsH * kRunH), int(run % kRunsW * kRunW)};
}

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

// Adds one stage. `own_row` is where the lane's run starts in it.
template <int kColumns>
__device__ __forceinline__ void add(const uint4* stage, int own_row, Sums<kRun>& sums) {
  const int lane = threadIdx.x % 32;
  const auto load_rows = [&](int step, int f, uint32_t (&rows)[4]) KG_INLINE {
    const int first = line_offset(2 * step), line = first + lane / 16 * (line_offset(2 * step + 1) - first);
    load_matrices(rows, Points::find(stage, own_row + line + point_offset(0, 0, 0, used_point(f))));
  };
  const auto weights = [&](int step, int j) {
    return Operand<8, kColumns>{stage + (step * Along::kTaps + j) * 2 * kColumns};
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

__device__ __forceinline__ void visit(const Params& p, int index, const Item& item, Sums<kRun>& sums) {
  const auto cell = [&](int i) KG_INLINE {
    const int run = threadIdx.x / 32 * 16 + i / kRun * 8 + threadIdx.x % 32 / 4;
    const Place own = place_of(run);
    const int d = item.cell.d + (D::kCells > 1 ? own.d * D::kLattice : 0);
    return cell_of({item.n, 0, d, item.cell.h + (own.h + kRunsDown * i % kRun) * H::kLattice,
                    item.cell.w + (own.w + !kRunsDown * i % kRun) * W::kLattice},
                   p.out, run < kRuns);
  };
  const auto channel = [&](int j) KG_INLINE {
    const int own = item.column_block * kColumns + channel_of<kTargetLast ? kStore : 1>(sums.column(j));
    return Channel::of(item.group * kTargetChannels + own, kTargetChannels % kColumns == 0 || own < kTargetChannels);
  };
  const unsigned tiles = p.tiles_d.value * p.tiles_h.value * p.tiles_w.value;
  const unsigned tile = index / (kColumnBlocks * p.groups.value);
  p.visitor.visit<TileShape<2 * kRun, kColumns / 4, true, kTargetLast ? 1 : kStore, kTargetLast ? kStore : 1>>(
      cell, channel, [&](int i, int j) KG_INLINE -> float& { return sums.at(i % kRun, i / kRun, j); },
      {item.n, int(tile % tiles * 4 * kConsumers + threadIdx.x / 32)});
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
    if (run >= kRuns || at.d >= p.out.d) continue;
    // A vector lies along the channels, or along w.
#pragma unroll
    for (int i = 0; i < kRun; i += kTargetLast ? 1 : kStore) {
      const int down = kRunsDown * i * H::kLattice, right = !kRunsDown * i * W::kLattice;
      if (at.h + down >= p.out.h || at.w + right >= p.out.w) continue;
      T* to = image + (at.offset + down * p.out.stride_h + right * (kTargetLast ? p.out.stride_w : 1));
#pragma unroll
      for (int j = 0; j < kColumns / 4; j += kTargetLast ? kStore : 1) {
        float values[kStore];
#pragma unroll
        for (int e = 0; e < kStore; ++e) values[e] = sums.at(i + e * !kTargetLast, half, j + e * kTargetLast);
        const int channel = channel_of<kTargetLast ? kStore : 1>(sums.column(j));
        if (kTargetChannels % kColumns == 0 || first + channel < kTargetChannels)
          store_whole(Packed<T, kStore>::round(values), to + channel * (kTargetLast ? 1 : p.out_stride_c));
      }
    }
  }
}

// Where rows are not made of aligned vectors, L2 is slow to piece sectors together. So a warp turns its sums over in
// shared memory, eight channels at a time, and its lanes store adjacent cells.
__device__ __forceinline__ void relay(const Params& p, const Item& item, Sums<kRun>& sums, float* buffer) {
  constexpr int kCells = 16 * kRun, kPitch = kRelayWords / 8, kTurns = ceil_div(kCells, 32),
                kTogether = kRun == 1 ? 2 : 1;
  const int lane = threadIdx.x % 32, own_channel = lane / kCells, first = item.column_block * kColumns + own_channel;
  T* image = p.target + item.n * p.out.stride_n + (item.group * kTargetChannels + first) * p.out_stride_c;
  int offsets[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int cell = turn * 32 + lane % kCells, run = threadIdx.x / 32 * 16 + cell / kRun;
    const Place own = place_of(run);
    const Reach at = p.out.reach(item.cell.d + own.d * D::kLattice, item.cell.h + own.h * H::kLattice,
                                 item.cell.w + (own.w + cell % kRun) * W::kLattice);
    offsets[turn] = run < kRuns && p.out.holds(at, {}) ? at.offset : -1;
  }
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4 * kRun; ++k) {
      const int i = k % kRun, half = k / kRun % 2, j = k / kRun / 2;
      buffer[sums.column(j) * kPitch + (half * 8 + lane / 4) * kRun + i] = sums.at(i, half, 2 * block + j);
    }
    __syncwarp();
#pragma unroll
    for (int c = 0; c < 8; c += kTogether)
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const bool real =
            offsets[turn] >= 0 && (kTargetChannels % kColumns == 0 || first + 8 * block + c < kTargetChannels);
        const T value = narrow<T>(buffer[(c + own_channel) * kPitch + turn * 32 + lane % kCells]);
        if (real) (image + (8 * block + c) * p.out_stride_c)[offsets[turn]] = value;
      }
  }
}

// The same for channels last with an odd number of channels. A warp turns over eight runs at a time, and its lanes
// store adjacent elements.
__device__ __forceinline__ void relay_last(const Params& p, const Item& item, Sums<kRun>& sums, float* buffer) {
  constexpr int kCells = 8 * kRun, kValues = kCells * kTargetChannels;
  const int lane = threadIdx.x % 32, first = item.group * kTargetChannels;
  int* offsets = reinterpret_cast<int*>(buffer);
  T *values = reinterpret_cast<T*>(offsets + kCells), *image = p.target + item.n * p.out.stride_n + first;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int run = threadIdx.x / 32 * 16 + half * 8 + lane / 4;
    const Place own = place_of(run);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Reach at =
          p.out.reach(item.cell.d + own.d * D::kLattice, item.cell.h + (own.h + kRunsDown * i) * H::kLattice,
                      item.cell.w + (own.w + !kRunsDown * i) * W::kLattice);
      const int cell = kRunsDown ? i * 8 + lane / 4 : lane / 4 * kRun + i;
      if (lane % 4 == 0) offsets[cell] = run < kRuns && p.out.holds(at, {}) ? at.offset : -1;
#pragma unroll
      for (int j = 0; j < kColumns / 4; ++j)
        if (const int c = sums.column(j); c < kTargetChannels)
          values[cell * kTargetChannels + c] = narrow<T>(sums.at(i, half, j));
    }
    __syncwarp();
#pragma unroll 8
    for (unsigned index = lane; index < kValues; index += 32) {
      const unsigned cell = quotient<kTargetChannels>(index);
      if (const int offset = offsets[cell]; offset >= 0)
        image[offset + int(index - cell * kTargetChannels)] = values[index];
    }
  }
}

__device__ __forceinline__ void multiply(const Params& p, Ring& ring, float* buffer) {
  const Place own = place_of(min(int(threadIdx.x / 32 * 16 + threadIdx.x % 16), kRuns - 1));
  const int own_row =
      kWeightVectors + Points::at(0, own.d * D::kCellPitch, own.h * H::kCellPitch, own.w * W::kCellPitch);
  for (int index = blockIdx.x; index < p.items; index += gridDim.x) {
    const Item item(p, index);
    Sums<kRun> sums;
#pragma unroll
    for (int j = 0; j < kColumns / 4; ++j) {
      const int channel = item.column_block * kColumns + channel_of<kTargetLast ? kStore : 1>(sums.column(j));
      const bool real = kTargetChannels % kColumns == 0 || channel < kTargetChannels;
      const float bias = p.visitor.start<kTargetChannels>(item.group, channel, real);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) sums.at(i / 2, i % 2, j) = bias;
    }
    item.each_stage(p.source.image, [&](int, int) {
      ring.await_full();
      add<kColumns>(ring.stage(), own_row, sums);
      ring.release();
      ring.advance();
    });
    if constexpr (Fused::kExists) visit(p, index, item, sums);
    if constexpr (!Fused::kStores) {
      continue;
    } else if constexpr (!kRelayWords) {
      store(p, item, sums);
    } else if constexpr (kTargetLast) {
      relay_last(p, item, sums, buffer);
    } else {
      relay(p, item, sums, buffer);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1) staged_gemm(const Params p) {
  extern __shared__ __align__(1024) uint4 shared[];
  Ring ring(shared, 1 + kTeamThreads);
  if (Ring::warpgroup() >= kConsumers) {
    keep_registers<kLoaderRegisters>();
    load(p, ring);
  } else {
    keep_registers<kConsumerRegisters>();
    multiply(p, ring, reinterpret_cast<float*>(shared + kSharedBytes / 16) + threadIdx.x / 32 * kRelayWords);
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
  const Params params{Source(o->source, call->source),
                      packed,
                      Visitor::of(o),
                      o->target,
                      Image(call->target),
                      call->target.stride.c,
                      int(call->source.size.n * s->tiles_d * s->tiles_h * s->tiles_w * passes),
                      Divisor(s->groups),
                      Divisor(s->tiles_d),
                      Divisor(s->tiles_h),
                      Divisor(s->tiles_w)};
  constexpr int kBytes = kSharedBytes + 4 * kConsumers * kRelayWords * sizeof(float);
  start<pack_stages>(ceil_div(vectors, 128), 128, 0, stream, o->weight, s->weight_stride, packed, vectors);
  start<staged_gemm, true>(s->blocks, kThreads, kBytes, stream, params);
  return launch_error();
}
