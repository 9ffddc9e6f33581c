// Convolution, or with kScatters its input gradient, as an implicit GEMM on tensor cores. The source is channels
// last, and the target may have any strides. kMerge groups are treated as one, with zeros between them.
//
// Rows of the product are target positions, columns are target channels, and depth runs over taps and then source
// channels, in units of kVector channels. A transposed convolution splits into stride^3 phases, each with its own taps.
//
// A warp loads its rows straight into fragments, one stage ahead, and taps share them through L1. Four lanes take
// four adjacent units, and the weights are packed in that same order of depth. They pass through shared memory.
// With kSkips, a block leaves out the taps that fall on padding for all its rows.
//
// With kSplits, a float32 product is three TF32 ones, of each operand's rounded value and its remainder. Tensor cores
// truncate as they add, so each stage is summed by itself and then added to the total.
//
// Wide layers are bound by the tensor cores and L2, narrow ones by L1.
#include "kernels/primitives/pass.cuh"

// Groups that are treated as one.
using plan::kMerge;
// Such a group's channels, and the source's pitch.
using plan::kSourceChannels, plan::kTargetChannels, plan::kSourcePitch;
// N of a block, and the tiles along M of a warp.
using plan::kColumns, plan::kTiles;
// The channels of one load, and a lane's loads for a row of a stage.
using plan::kVector, plan::kLoads;
// The elements of one store.
using plan::kStore;
// Whether a block leaves out taps that reach only padding.
using plan::kSkips;
// Whether a float32 product is made of three TF32 ones.
using plan::kSplits;
// Whether the weights are sums of taps, from summed_taps.cu.
using plan::kFolded;
// Blocks that must fit a multiprocessor together.
using plan::kBlocksPerSm;

#include "epilogue/visitor.cuh"
#include "kernels/dense/merged_weights.cuh"
#include "kernels/primitives/warpgroup.cuh"

namespace {

constexpr int kPiece = kProductColumns<kColumns>, kPieces = kColumns / kPiece;
using Product = std::conditional_t<kHasWgmma, WarpgroupProduct<T, kPiece>, WarpProduct<T, kPiece>>;
using Unit = Packed<T, kVector>;

constexpr int kThreads = 256, kBlockRows = kThreads / 2 * kTiles;
constexpr int kUnits = kSourcePitch / kVector;  // Of one tap.
constexpr int kStageUnits = 4 * kLoads, kWords = kLoads * Unit::kWords;
constexpr int kPartVectors = kWords * kColumns, kStageVectors = (1 + kSplits) * kPartVectors;
constexpr int kColumnBlocks = ceil_div(kTargetChannels, kColumns);
constexpr bool kOneTapAStage = kUnits % kStageUnits == 0;
static_assert(kWords % 2 == 0 && (kOneTapAStage || !kSkips));

// The taps of one phase along one axis: `count` of them from `first`, `period` apart.
struct Comb {
  int phase = 0, first = 0, period = 1, count, size, stride, dilation, before;

  __device__ Comb(const Window& window, int& phases)
      : count(window.size), size(window.size), stride(window.stride), dilation(window.dilation), before(window.before) {
    if (!kScatters || stride == 1) return;
    phase = phases % stride;
    phases /= stride;
    while (first < size && (phase + before - first * dilation) % stride) ++first;
    while (period * dilation % stride) ++period;
    count = ceil_div(size - first, period);
  }

  __device__ int tap(int j) const { return first + j * period; }
  __device__ int reach(int j) const {
    return kScatters ? (phase + before - tap(j) * dilation) / stride : j * dilation - before;
  }
  __device__ int source(int cell) const { return kScatters ? cell : cell * stride; }
  __device__ int target(int cell) const { return kScatters ? cell * stride + phase : cell; }
};

struct Phase {
  Comb w, h, d;

  __device__ Phase(const Windows& k, int index) : w(k.w, index), h(k.h, index), d(k.d, index) {}
  __device__ int taps() const { return d.count * h.count * w.count; }
};

struct Settings {
  Filters filters;
  int64_t phases, stages, most_taps, cells_d, cells_h, cells_w, row_blocks;
};

// Lays the weights out as the main kernel's stages: [group][phase][column block][stage][part][word][column].
__global__ void __launch_bounds__(128) pack_filters(const T* weight, uint4* packed, Settings s, int vectors) {
  release_dependents();
  const int index = blockIdx.x * 128 + threadIdx.x;
  if (index >= vectors) return;
  const int word = index / kColumns % kWords, stage = index / kStageVectors % int(s.stages);
  const int pass = index / kStageVectors / int(s.stages), group = pass / kColumnBlocks / int(s.phases);
  const int target = pass % kColumnBlocks * kColumns + channel_of<kStore>(index % kColumns);
  const Phase phase(s.filters.windows, pass / kColumnBlocks % int(s.phases));
  const Extent stride = s.filters.stride;

  Packed<T, 16 / sizeof(T)> vector{};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int unit = stage * kStageUnits + word / Unit::kWords * 4 + t, j = unit / kUnits;
    if (j >= phase.taps() || target >= kTargetChannels) continue;
    const T* tap = weight + phase.d.tap(j / phase.w.count / phase.h.count) * stride.d +
                   phase.h.tap(j / phase.w.count % phase.h.count) * stride.h +
                   phase.w.tap(j % phase.w.count) * stride.w;
    vector.word[t] = depth_word<T>([&](int i) {
      const int source = unit % kUnits * kVector + word % Unit::kWords * 4 / int(sizeof(T)) + i;
      const int64_t at = filter_offset(stride, group, source, target);
      Packed<T, 1> value = are_joined(source, target) ? Packed<T, 1>::load(tap + at) : Packed<T, 1>{};
      if (kSplits && kFolded) value.word[0] &= ~1u;  // That bit is a mark, for epilogue/definition.cuh.
      if (kSplits && index / kPartVectors % 2) value.word[0] = remainder_of(value.word[0]);
      return value;
    });
  }
  vector.store(reinterpret_cast<T*>(packed + index));
}

struct Params {
  const T* source;
  const uint4* packed;
  Visitor visitor;
  T* target;
  Image image;
  Tensor out;
  Windows windows;
  int stages, volume;
  Divisor phases, groups, batch, cells, cells_h, cells_w;
};

// One of a thread's rows. To skip taps along w as well, a block takes a few cells from each of several images.
struct Row {
  int n, d, h, w;
  bool exists;

  __device__ Row(const Params& p, int block, int i) {
    d = n = block * kBlockRows + (threadIdx.x / 32 * kTiles + i / 2) * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
    if (kSkips) {
      const int along = d % 16;
      d /= 16;
      n = p.batch.peel(d);
      d = d * 16 + along;
    } else {
      d = p.cells.peel(n);
    }
    exists = n < p.batch.value && d < p.volume;
    w = p.cells_w.peel(d);
    h = p.cells_h.peel(d);
  }
};

// A thread's part of one stage of the source, as fragments.
struct Rows {
  uint32_t fragments[kTiles][kWords / 2][4];

  __device__ __forceinline__ uint32_t& word(int i) { return fragments[i / (2 * kWords)][i / 4 % (kWords / 2)][i % 4]; }

  __device__ __forceinline__ void fetch(const Image& image, const Reach (&corners)[2 * kTiles],
                                        const T* const (&starts)[2 * kTiles], const Reach* taps, int last_tap,
                                        unsigned stage) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const unsigned first = stage * kStageUnits, own = load * 4 + threadIdx.x % 4;
      const Reach tap = taps[kOneTapAStage ? first / kUnits : min(int((first + own) / kUnits), last_tap + 1)];
      const int offset = tap.offset + (kOneTapAStage ? first % kUnits + own : (first + own) % kUnits) * kVector;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        Unit unit{};
        if (image.holds(corners[i], tap)) unit = Unit::load(starts[i] + offset);
#pragma unroll
        for (int e = 0; e < Unit::kWords; ++e) {
          const int word = load * Unit::kWords + e;
          fragments[i / 2][word / 2][word % 2 * 2 + i % 2] = unit.word[e];
        }
      }
    }
  }
};

struct Sums {
  float of[kTiles][kPieces][kPiece / 2];

  // The sum of row `i` in the thread's `j`th column.
  __device__ __forceinline__ float& at(int i, int j) {
    return of[i / 2][j / (kPiece / 4)][j % (kPiece / 4) / 2 * 4 + i % 2 * 2 + j % 2];
  }
  static __device__ int channel(int j) { return channel_of<kStore>(j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2); }

  __device__ __forceinline__ void pin(Rows& rows) {
#pragma unroll
    for (int i = 0; i < kTiles * kPieces; ++i) Product::pin(of[i / kPieces][i % kPieces]);
#pragma unroll
    for (int i = 0; i < kTiles * kWords / 2; ++i) Product::pin_held(rows.fragments[i % kTiles][i / kTiles]);
  }

  __device__ __forceinline__ void add(Rows& rows, const uint4* weights) {
#pragma unroll
    for (int i = 0; i < (sizeof(T) == 4 ? kTiles * kWords * 2 : 0); ++i) rows.word(i) = round_to_tf32(rows.word(i));
    pin(rows);
    Product::begin();
    multiply(rows, weights);
    Product::commit();
  }

  // The small terms come first, while the sums are small too.
  __device__ __forceinline__ void add_split(Rows& rows, Rows& remainders, const uint4* weights) {
#pragma unroll
    for (int i = 0; i < kTiles * kWords * 2; ++i) {
      uint32_t& word = rows.word(i);
      remainders.word(i) = remainder_of(word);
      word = round_to_tf32(word);
    }
    pin(rows);
    pin(remainders);
    Product::begin();
    multiply(remainders, weights);
    multiply(rows, weights + kPartVectors);
    multiply(rows, weights);
    Product::commit();
  }

  // Adds the sums of a stage, and clears them.
  __device__ __forceinline__ void take(Sums& stage) {
#pragma unroll
    for (int k = 0; k < kTiles * kColumns / 2; ++k) {
      float& part = stage.at(k % (2 * kTiles), k / (2 * kTiles));
      at(k % (2 * kTiles), k / (2 * kTiles)) += part;
      part = 0;
    }
  }

  __device__ __forceinline__ void multiply(const Rows& rows, const uint4* weights) {
#pragma unroll
    for (int step = 0; step < kWords / 2; ++step)
#pragma unroll
      for (int i = 0; i < kTiles * kPieces; ++i)
        Product::multiply_held(of[i % kTiles][i / kTiles], rows.fragments[i % kTiles][step],
                               Operand<8, kColumns>{weights + 2 * step * kColumns + i / kTiles * kPiece});
  }

  __device__ __forceinline__ void visit(const Params& p, const Phase& phase, int block, int group, int first_column) {
    const auto cell = [&](int i) {
      const Row row(p, block, i);
      const Extent at{row.exists ? row.n : 0, 0, phase.d.target(row.d), phase.h.target(row.h), phase.w.target(row.w)};
      return cell_of(at, p.out.size, row.exists);
    };
    const auto own_channel = [&](int j) {
      const int own = first_column + channel(j);
      return Channel::of(group * kTargetChannels + own, kTargetChannels % kColumns == 0 || own < kTargetChannels);
    };
    p.visitor.visit<TileShape<2 * kTiles, kColumns / 4, true, 1, kStore>>(
        cell, own_channel, [&](int i, int j) -> float& { return at(i, j); },
        {0, 0, group * kColumnBlocks + first_column / kColumns});
  }

  __device__ __forceinline__ void store(const Params& p, const Phase& phase, int block, int group, int first_column) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const Row cell(p, block, i);
      const Extent place{cell.n, group * kTargetChannels + first_column, phase.d.target(cell.d), phase.h.target(cell.h),
                         phase.w.target(cell.w)};
      if (!cell.exists || place.d >= p.out.size.d || place.h >= p.out.size.h || place.w >= p.out.size.w) continue;
      T* row = p.target + offset_of(place, p.out.stride);
#pragma unroll
      for (int j = 0; j < kColumns / 4; j += kStore) {
        float run[kStore];
#pragma unroll
        for (int e = 0; e < kStore; ++e) run[e] = at(i, j + e);
        if (kTargetChannels % kColumns == 0 || first_column + channel(j) < kTargetChannels)
          store_whole(Packed<T, kStore>::round(run), row + channel(j) * (kStore > 1 ? 1 : p.out.stride.c));
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) implicit_gemm(const Params p) {
  extern __shared__ uint4 stages[];
  int block = blockIdx.x / kColumnBlocks;
  const int column_block = blockIdx.x % kColumnBlocks, phase_index = p.phases.peel(block), group = p.groups.peel(block);
  const Phase phase(p.windows, phase_index);
  const int tap_count = phase.taps(), stage_count = ceil_div(tap_count * kUnits, kStageUnits);
  Reach* taps = reinterpret_cast<Reach*>(stages + 2 * kStageVectors);
  for (int j = threadIdx.x; j <= tap_count; j += kThreads)
    taps[j] = j == tap_count
                  ? Reach::nowhere()
                  : p.image.reach(phase.d.reach(j / phase.w.count / phase.h.count),
                                  phase.h.reach(j / phase.w.count % phase.h.count), phase.w.reach(j % phase.w.count));

  Reach corners[2 * kTiles];
  const T* starts[2 * kTiles];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const Row cell(p, block, i);
    corners[i] = p.image.reach(phase.d.source(cell.d), phase.h.source(cell.h), phase.w.source(cell.w));
    starts[i] = p.source + cell.n * p.image.stride_n + group * kSourcePitch + corners[i].offset;
    if (!cell.exists) corners[i].w = Reach::nowhere().d;
  }
  Sums sums;
#pragma unroll
  for (int j = 0; j < kColumns / 4; ++j) {
    const int channel = column_block * kColumns + Sums::channel(j);
    const float bias = p.visitor.start<kTargetChannels>(group, channel, channel < kTargetChannels);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) sums.at(i, j) = bias;
  }
  __syncthreads();

  uint32_t live = 0;
  for (int j = 0; j < (kSkips ? tap_count : 0); ++j) {
    bool reached = false;
#pragma unroll
    for (const Reach& corner : corners) reached |= p.image.holds(corner, taps[j]);
    live |= uint32_t(__syncthreads_or(reached) != 0) << j;
  }
  const auto first_live = [&](int stage) {
    while (kSkips && stage < stage_count && !(live >> (stage * kStageUnits / kUnits) & 1))
      stage += kUnits / kStageUnits;
    return stage;
  };
  const uint4* packed = p.packed + int64_t((group * p.phases.value + phase_index) * kColumnBlocks + column_block) *
                                       p.stages * kStageVectors;
  Rows rows[2], remainders;
  Sums of_stage{};
  const auto fetch = [&](int stage, int buffer) {
    if (stage >= stage_count) return;
    rows[buffer].fetch(p.image, corners, starts, taps, tap_count - 1, stage);
#pragma unroll
    for (int i = 0; i < kStageVectors; i += kThreads)
      if (i + kThreads <= kStageVectors || i + threadIdx.x < kStageVectors)
        copy_async(stages + buffer * kStageVectors + i + threadIdx.x, packed + stage * kStageVectors + i + threadIdx.x);
  };

  int stage = first_live(0);
  await_predecessor();
  fetch(stage, 0);
#pragma unroll 1
  while (stage < stage_count) {
#pragma unroll
    for (int buffer = 0; buffer < 2; ++buffer) {
      if (stage >= stage_count) break;
      // Past the barrier this stage's weights are complete, and every warp is done with the other's.
      await_copies();
      Product::publish();
      __syncthreads();
      stage = first_live(stage + 1);
      if (!kHasWgmma) fetch(stage, buffer ^ 1);
      if constexpr (kSplits) {
        of_stage.add_split(rows[buffer], remainders, stages + buffer * kStageVectors);
      } else {
        sums.add(rows[buffer], stages + buffer * kStageVectors);
      }
      if (kHasWgmma) fetch(stage, buffer ^ 1);
      Product::await();
      (kSplits ? of_stage : sums).pin(rows[buffer]);
      if constexpr (kSplits) {
        of_stage.pin(remainders);
        sums.take(of_stage);
      }
    }
  }
  if constexpr (kVisits) sums.visit(p, phase, block, group, column_block * kColumns);
  if constexpr (Fused::kStores) sums.store(p, phase, block, group, column_block * kColumns);
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const Settings* s, const Operands* o, cudaStream_t stream) {
  uint4* const packed = static_cast<uint4*>(o->scratch);
  const int passes = s->filters.groups * s->phases * kColumnBlocks, vectors = passes * s->stages * kStageVectors;
  const int volume = s->cells_d * s->cells_h * s->cells_w;
  const Params params{o->source,
                      packed,
                      Visitor::of(call, o),
                      o->target,
                      Image(call->source),
                      call->target,
                      s->filters.windows,
                      int(s->stages),
                      volume,
                      Divisor(s->phases),
                      Divisor(s->filters.groups),
                      Divisor(call->source.size.n),
                      Divisor(volume),
                      Divisor(s->cells_h),
                      Divisor(s->cells_w)};
  const int shared_bytes = (2 * kStageVectors + s->most_taps + 1) * sizeof(uint4);
  start<pack_filters>(ceil_div(vectors, 128), 128, 0, stream, o->weight, packed, *s, vectors);
  start<implicit_gemm, kOverlapsLaunches>(passes * s->row_blocks, kThreads, shared_bytes, stream, params);
  return launch_error();
}
