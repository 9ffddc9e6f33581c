// The gradient of a convolution's weights, as an implicit GEMM whose taps share a tile of the big side.
// Either tensor may be in either layout. A prologue runs on the big side, so that an activation need not be saved.
//
// Rows of the product are units: one tap of a group in one chunk of the big side's channels. Columns are channels of
// the small side, and depth runs over a tile's cells. A block keeps the sums of one group of taps, one slab and
// kColumns columns through its part of the tiles, and weight_totals.cuh adds the parts. With kSkips, a group's tiles
// cover only the cells from which it reaches inside, so it may need fewer parts.
//
// Rows come into registers at each tap's own address. Wide layers are bound by the tensor cores, and narrow ones by
// memory or by shared memory.
//
// Cells in a tile's overhang hold zeros, which make NaN of a point that is not finite. With kOverhangs, a block that
// finds a NaN therefore sums its part again, with those cells' rows masked.
#include "kernels/primitives/pass.cuh"

// The tile and the taps along each axis, from `Cut.constants` of cuts.py.
using plan::D, plan::H, plan::W;
// The small side's tile, as `Rows` is the big side's.
using plan::Columns;
// Groups that are treated as one.
using plan::kMerge;
// A consumer's tiles of 64 rows, and the steps along K that are unrolled together.
using plan::kTiles, plan::kUnroll;
// Whether tiles leave out cells that reach only padding, and whether any passes the image's end.
using plan::kSkips, plan::kOverhangs;
// The side whose sums are the bias's gradient, if any.
using plan::kBigBias, plan::kSmallBias;

#include "kernels/dense/staged/tile.cuh"
#include "kernels/dense/weight_totals.cuh"

namespace {

constexpr bool kWords = sizeof(T) == 4;
constexpr int kDepth = 2 * kChunk, kCells = D::kCells * H::kCells * W::kCells, kSteps = ceil_div(kCells, kDepth);
constexpr int kTaps = D::kTaps * H::kTaps * W::kTaps, kUnits = kTaps * Rows::kChunks, kTileUnits = 64 / kChunk;
constexpr int kSlabs = ceil_div(Rows::kChannels, Rows::kChunks* kChunk),
              kColumnBlocks = ceil_div(Columns::kChannels, kColumns);
constexpr int kFilterRows = D::kSize * H::kSize * W::kSize * Rows::kPitch;
// The bias's gradient rides along. The small side's is the product with a spare unit of ones. The big side's is the
// sum of the rows of those kCovering taps that between them meet every point once.
constexpr int kCovering = kBigBias ? D::kStride * H::kStride * W::kStride : kSmallBias;
constexpr int kBiasChannels = kBigBias ? Rows::kChannels : Columns::kChannels;
static_assert(Rows::kSize + Columns::kSize <= kStageVectors && kSteps % kUnroll == 0);
static_assert(!Columns::kAsynchronous || Rows::kSize % 64 + kStageVectors % 64 == 0);
static_assert(kUnits + kSmallBias <= kConsumers * kTiles * kTileUnits && Rows::kInterleave == W::kCellPitch);

// Along one axis, the tiles that a group of taps needs.
template <class Axis>
struct Span {
  int first = 0, tiles;

  __device__ Span(int group, int big, int small) {
    if (kSkips && Axis::kLattice == 1) {
      const int low = first_point<Axis>(0, group), high = low + (Axis::kTaps - 1) * Axis::kTapStep * Axis::kDilation;
      first = max(-floor_div(high, Axis::kStride), 0) & -Axis::kAlignment;
      small = max(min(floor_div(big - 1 - low, Axis::kStride) + 1, small) - first, 0);
    }
    tiles = Axis::kLattice * ceil_div(ceil_div(small, Axis::kLattice), Axis::kCells);
  }
};

struct Cover {
  Place big, small;
  int batch, share;  // The most tiles in a part.

  struct Spans {
    Span<D> d;
    Span<H> h;
    Span<W> w;
    int tiles, parts;

    __device__ Place first_cell_of(int tile_d, int tile_h, int tile_w) const {
      return {d.first + first_cell<D>(tile_d), h.first + first_cell<H>(tile_h), w.first + first_cell<W>(tile_w)};
    }
  };

  __device__ Spans of(Place taps) const {
    Spans s{{taps.d, big.d, small.d}, {taps.h, big.h, small.h}, {taps.w, big.w, small.w}};
    s.tiles = batch * s.d.tiles * s.h.tiles * s.w.tiles;
    s.parts = ceil_div(s.tiles, share);
    return s;
  }

  template <class Axis>
  static __device__ int group_of(int tap) {
    return Axis::kTapStep > 1 ? tap % Axis::kTapStep : tap / Axis::kTaps;
  }
  __device__ int count(int parts, int kd, int kh, int kw) const {
    return kSkips ? of({group_of<D>(kd), group_of<H>(kh), group_of<W>(kw)}).parts : parts;
  }
};

struct Params {
  Source big, small;
  float *parts, *bias_parts;
  Cover cover;
  Divisor groups;
#ifdef KG_FUSED
  Visitor visitor;
#endif
};

__device__ __forceinline__ Visitor visitor_of(const Params& p) {
#ifdef KG_FUSED
  return p.visitor;
#else
  return {};
#endif
}

struct Block {
  int part, group, slab, column_block;
  Place taps;

  __device__ explicit Block(const Params& p)
      : part(blockIdx.x / (kColumnBlocks * kSlabs * kTapGroups)),
        slab(blockIdx.x / kColumnBlocks % kSlabs),
        column_block(blockIdx.x % kColumnBlocks),
        taps(Place::of_tap_group(blockIdx.x / (kColumnBlocks * kSlabs) % kTapGroups)) {
    group = p.groups.peel(part);
  }
};

// Blocks take every `parts`th tile, so that neighbouring tiles are in L2 together.
__device__ __forceinline__ void load(const Params& p, Ring& ring) {
  const Block block(p);
  const Cover::Spans spans = p.cover.of(block.taps);
  const Divisor tiles_d(spans.d.tiles), tiles_h(spans.h.tiles), tiles_w(spans.w.tiles);
  for (int tile = block.part; tile < spans.tiles; tile += spans.parts, ring.advance()) {
    if (!ring.is_own_turn()) continue;
    int n = tile;
    const int w = tiles_w.peel(n), h = tiles_h.peel(n), d = tiles_d.peel(n);
    const Place cell = spans.first_cell_of(d, h, w);
    Tile<Rows>(p.big, n, block.group, block.slab, first_point(cell, block.taps))
        .load(ring.stage(), [&] { ring.await_empty(); }, visitor_of(p));
    Tile<Columns, false>(p.small, n, block.group, block.column_block, cell).load(ring.stage() + Rows::kSize, [] {});
    if (!Columns::kAsynchronous) ProductOf<8>::publish();
    if (Rows::kAsynchronous || Columns::kAsynchronous) ring.full().arrive_after_copies();
    if (!Rows::kAsynchronous || !Columns::kAsynchronous) ring.publish();
  }
  await_copies();
}

// One of the units that the warp holds of its `tile`th product.
struct Unit {
  int index, chunk;
  Place tap;

  __device__ Unit(int tile, int own) : index((tile * kConsumers * 4 + threadIdx.x / 32) * (kTileUnits / 4) + own) {
    // In float32, two units that are read together lie half of the banks apart.
    constexpr int kSet = Rows::kChunks < 8 ? Rows::kChunks : 8;
    const unsigned real = min(index, kUnits - 1), j = real % kSet, t = real / Rows::kChunks;
    chunk = real % Rows::kChunks - j + (kWords ? j / 2 + j % 2 * (kSet / 2) : j);
    tap = {int(t / (W::kTaps * H::kTaps)), int(t / W::kTaps % H::kTaps), int(t % W::kTaps)};
  }
  __device__ int offset() const {
    return Tile<Rows>::at(chunk, tap.d * D::kTapPitch, tap.h * H::kTapPitch, tap.w * W::kTapPitch);
  }
};

// Where the point of tap 0 lies for a cell of a step. Cells past the last meet zeros.
__device__ __forceinline__ int cell_offset(int step, unsigned own) {
  constexpr bool kInOneRow = W::kCells % kDepth == 0;
  const unsigned cell = kInOneRow ? step * kDepth : min(step * kDepth + own, unsigned(kCells - 1)),
                 row = cell / W::kCells;
  return Tile<Rows>::at(0, row / H::kCells * D::kCellPitch, row % H::kCells * H::kCellPitch, 0) +
         (cell % W::kCells + own * kInOneRow) * Tile<Rows>::kWidth;
}

// Clears a fragment's values in the cells that lie outside. `room` reaches from the tile's first cell to the side's
// end.
__device__ __forceinline__ void mask(uint32_t (&rows)[4], int step, Place room) {
  constexpr int kInWord = 4 / sizeof(T);
#pragma unroll
  for (int i = 0; i < 2 * kInWord; ++i) {
    const unsigned cell = step * kDepth + (i / kInWord * 4 + threadIdx.x % 4) * kInWord + i % kInWord;
    const int d = cell / (W::kCells * H::kCells), h = cell / W::kCells % H::kCells, w = cell % W::kCells;
    const bool inside =
        cell < kCells && d * D::kLattice < room.d && h * H::kLattice < room.h && w * W::kLattice < room.w;
    const uint32_t kept = inside ? ~0u : kWords ? 0 : 0xffff0000u >> i % 2 * 16;
    rows[i / kInWord * 2] &= kept, rows[i / kInWord * 2 + 1] &= kept;
  }
}

struct Gradients {
  Sums<kTiles> sums = {};
  float row_sums[kTiles][2] = {};

  __device__ __forceinline__ void add_rows(int tile, const uint32_t (&rows)[4]) {
    if constexpr (kWords) {
      row_sums[tile][0] += __uint_as_float(rows[0]) + __uint_as_float(rows[2]);
      row_sums[tile][1] += __uint_as_float(rows[1]) + __uint_as_float(rows[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) row_sums[tile][i % 2] += element_of<T>(rows + i, 0) + element_of<T>(rows + i, 1);
    }
  }

  // Such a NaN fills its row, so one column shows it.
  __device__ __forceinline__ bool has_nan() {
    bool found = false;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) found |= isnan(sums.at(i / 2, i % 2, 0));
    return found;
  }

  template <bool kMasks>
  __device__ __forceinline__ void add(const uint4* stage, const int (&offsets)[kTiles], Place room = {}) {
    constexpr int kTogether = kMasks ? 1 : kUnroll;
    const int lane = threadIdx.x % 32;
    const uint32_t ones = kWords ? __float_as_uint(1.f) : narrow_pair<T>(1.f, 1.f);
#pragma unroll 1
    for (int turn = 0; turn < kSteps; turn += kTogether) {
      // Where it knows the counter's step, nvcc 13.0 drops a division of the counter from some addresses.
      const int first = kTogether < kSteps ? forget_value(turn) : 0;
      const auto load_rows = [&](int f, uint32_t (&rows)[4]) KG_INLINE {
        const int step = first + f / kTiles, tile = f % kTiles;
        if constexpr (kWords) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint4* point = Tile<Rows>::find(stage, offsets[tile] + cell_offset(step, lane % 4 + 4 * i));
            const uint2 pair = reinterpret_cast<const uint2*>(point)[lane / 4 % 2];
            rows[2 * i] = pair.x, rows[2 * i + 1] = pair.y;
          }
        } else {
          load_transposed(rows, Tile<Rows>::find(stage, offsets[tile] + cell_offset(step, lane / 16 * 8 + lane % 8)));
        }
        if constexpr (kMasks) mask(rows, step, room);
        if (kBigBias) add_rows(tile, rows);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (kSmallBias && tile == kUnits / (kConsumers * kTileUnits) &&
              Unit(tile, kWords ? lane / 8 : i % 2).index == kUnits)
            rows[i] = ones;
      };
      const auto columns = [&](int step) KG_INLINE {
        constexpr int kWidth = Tile<Columns>::kWidth, kPitch = Columns::kChunkPitch;
        using B = std::conditional_t<kWords, Operand<8, kPitch>, OperandAcross<kWidth, kPitch>>;
        return B{stage + Rows::kSize + (first + step) * (kWords ? 2 * kPitch : 16 * kWidth)};
      };
      if constexpr (kHasWgmma) {
        sums.template each_fragment<kTogether * kTiles>(load_rows, [&](int f, const uint32_t (&rows)[4]) KG_INLINE {
          sums.template add<!kWords>(f % kTiles, rows, columns(f / kTiles));
        });
      } else {
#pragma unroll
        for (int step = 0; step < kTogether; ++step) {
          uint32_t rows[kTiles][4];
#pragma unroll
          for (int i = 0; i < kTiles; ++i) load_rows(step * kTiles + i, rows[i]), round_fragment(rows[i]);
          sums.template add_to_all<!kWords>([&](int i) KG_INLINE { return rows[i]; }, columns(step));
        }
      }
    }
  }

  __device__ __forceinline__ void store(const Params& p, const Block& block) {
    constexpr bool kInPairs = kWords && Rows::kChannels % 2 + Rows::kPitch % 2 == 0;
    const int g = threadIdx.x % 32 / 4, groups = p.groups.value;
    float* own = p.parts + int64_t(block.part * groups + block.group) * Columns::kChannels * kFilterRows;
    const auto bias_part = [&](int tap) {
      return p.bias_parts + ((block.part * kCovering + tap) * groups + block.group) * kBiasChannels;
    };
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2, half = i % 2, element = kWords ? g % 2 * 2 + half : g;
      const Unit unit(tile, kWords ? g / 2 : half);
      const Place k{tap_of<D>(block.taps.d, unit.tap.d), tap_of<H>(block.taps.h, unit.tap.h),
                    tap_of<W>(block.taps.w, unit.tap.w)};
      const int channel = (block.slab * Rows::kChunks + unit.chunk) * kChunk + element;
      const bool real =
          unit.index < kUnits && k.d < D::kSize && k.h < H::kSize && k.w < W::kSize && channel < Rows::kChannels;
      const bool is_bias =
          kSmallBias && unit.index == kUnits && element + block.slab + block.taps.d + block.taps.h + block.taps.w == 0;
      float* to = is_bias ? bias_part(0) : own + ((k.d * H::kSize + k.h) * W::kSize + k.w) * Rows::kPitch + channel;
#pragma unroll
      for (int j = 0; j < kColumns / 4; ++j) {
        const int column = block.column_block * kColumns + Tile<Columns>::channel(sums.column(j));
        if (Columns::kChannels % kColumns && column >= Columns::kChannels) continue;
        if (is_bias) to[column] = sums.at(tile, half, j);
        if (real && !kInPairs) to[column * kFilterRows] = sums.at(tile, half, j);
        const float pair[] = {sums.at(tile, 0, j), sums.at(tile, 1, j)};
        if (real && kInPairs && half == 0) store_whole(Packed<float, 2>::round(pair), to + column * kFilterRows);
      }
      if (!kBigBias) continue;
      float total = row_sums[tile][half];
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const Place phase{k.d - D::kBefore, k.h - H::kBefore, k.w - W::kBefore};
      const bool covers = within(phase.d, D::kStride) && within(phase.h, H::kStride) && within(phase.w, W::kStride);
      if (real && covers && block.column_block + threadIdx.x % 4 == 0)
        bias_part((phase.d * H::kStride + phase.h) * W::kStride + phase.w)[channel] = total;
    }
  }
};

// From the first cell of the block's `i`th tile to the end of the small side.
__device__ __forceinline__ Place room_of(const Params& p, int i) {
  const Block block(p);
  const Cover::Spans spans = p.cover.of(block.taps);
  const unsigned tile = block.part + i * spans.parts, row = tile / spans.w.tiles;
  const Place cell =
      spans.first_cell_of(row / spans.h.tiles % spans.d.tiles, row % spans.h.tiles, tile % spans.w.tiles);
  return {p.cover.small.d - cell.d, p.cover.small.h - cell.h, p.cover.small.w - cell.w};
}

__device__ __forceinline__ void multiply(const Params& p, Ring& ring, int tiles) {
  int offsets[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) offsets[tile] = Unit(tile, threadIdx.x / 8 % (kTileUnits / 4)).offset();
  Gradients gradients;
  const auto each_tile = [&](auto add) KG_INLINE {
    for (int i = 0; i < tiles; ++i, ring.advance()) {
      ring.await_full();
      if (Columns::kAsynchronous) ProductOf<8>::publish();
      add(i);
      ring.release();
    }
  };
  each_tile([&](int) KG_INLINE { gradients.add<false>(ring.stage(), offsets); });
  // The stores come first, so that no warpgroup's wait for the others holds them back.
  gradients.store(p, Block(p));
  if (kOverhangs && __builtin_expect(any_in_block(gradients.has_nan()), 0)) {
    gradients = {};
    each_tile([&](int i) KG_INLINE { gradients.add<kOverhangs>(ring.stage(), offsets, room_of(p, i)); });
    gradients.store(p, Block(p));
  }
}

__global__ void __launch_bounds__(kThreads, 1) staged_weights(const Params p) {
  extern __shared__ __align__(1024) uint4 shared[];
  release_dependents();
  const Block block(p);
  const Cover::Spans spans = p.cover.of(block.taps);
  if (block.part >= spans.parts) return;
  for (int i = threadIdx.x; i < (kCells % kDepth ? kStages * Columns::kSize : 0); i += kThreads)
    shared[i / Columns::kSize * kStageVectors + Rows::kSize + i % Columns::kSize] = make_uint4(0, 0, 0, 0);
  Ring ring(shared, (Rows::kAsynchronous || Columns::kAsynchronous) * kTeamThreads +
                        (!Rows::kAsynchronous || !Columns::kAsynchronous) * kTeamThreads);
  if (Ring::warpgroup() >= kConsumers) {
    keep_registers<kLoaderRegisters>();
    load(p, ring);
    // A loop around one call would cost the first its uniform registers.
    if (kOverhangs && __builtin_expect(any_in_block(false), 0)) load(p, ring);
  } else {
    keep_registers<kConsumerRegisters>();
    multiply(p, ring, ceil_div(spans.tiles - block.part, spans.parts));
  }
}

struct Settings {
  Filters filters;
  int64_t share, parts;
};

}  // namespace

KG_LAUNCHER launch(const Call* call, const Settings* s, const Operands* o, cudaStream_t stream) {
  float* const parts = static_cast<float*>(o->scratch);
  const auto extents = [](const Extent& size) { return Place{int(size.d), int(size.h), int(size.w)}; };
  const int groups = s->filters.groups, sums = groups * Columns::kChannels * kFilterRows;
  const Cover cover{extents(call->source.size), extents(call->target.size), int(call->source.size.n), int(s->share)};
  Params params{Source(o->source, call->source),
                Source(o->target, call->target),
                parts,
                parts + s->parts * sums,
                cover,
                Divisor(groups)};
#ifdef KG_FUSED
  params.visitor = Visitor::of(call, o);
#endif
  start<staged_weights>(s->parts * groups * kTapGroups * kSlabs * kColumnBlocks, kThreads, kSharedBytes, stream,
                        params);
  add_parts(s->filters, {parts, int(s->parts), sums}, o->weight_gradient, cover,
            {params.bias_parts, int(s->parts * kCovering), kCovering ? groups * kBiasChannels : 0}, o->bias_gradient,
            stream);
  return launch_error();
}
