// Transposed convolution as an implicit GEMM on tensor cores, channels first.
//
// The output splits into cells of stride^3 elements. Each place in a cell (a phase) is a dense stride-1 convolution
// of the input, with no inserted zeros. Rows of the product are cells, and columns are output channels.
//  - All phases along w are held side by side, so that a thread stores whole vectors.
//  - Along d and h, phases are either separate work items, or folded into the columns with zeros for missing taps.
//
// A block loops over items (a tile of cells, a phase, kColumns columns), and within one over slabs of input channels.
// A slab is transposed on its way into shared memory, with its halo, and all taps read it there at shifted addresses.
// The next slab, even the next item's, is on its way while this one is multiplied.
//
// A warpgroup owns 8 rows of 8 * kRun cells, and a thread kRun adjacent cells in two of those rows. The tile's rows
// are stored de-interleaved by kRun, so that every product still reads runs of 8 adjacent vectors.
//
// Wide layers are bound by the tensor cores' reads of shared memory, the others by writing the output.
#include "primitives/launch.cuh"
#include "primitives/warpgroup.cuh"

namespace {

using Product = std::conditional_t<kHopper, WarpgroupProduct<T, kColumns>, WarpProduct<T, kColumns>>;

constexpr int kThreads = 128 * kGroupsD * kGroupsH;
constexpr int kTileH = 8 * kGroupsH, kTileW = 8 * kRun;
constexpr int kChunk = 16 / sizeof(T);  // Channels in one 16-byte vector.
constexpr int kSlabs = ceil_div(kInChannels, kChunks* kChunk);
constexpr int kColumnBlocks = ceil_div(D::kFold * H::kFold * kOutChannels, kColumns);
constexpr int kPasses = D::kPhases * H::kPhases * kColumnBlocks;

// Shared memory, in vectors. Input: [chunk][plane][row][cell % kRun][cell / kRun]. Weights: [tap][chunk][column].
constexpr int kPlanes = kGroupsD + (D::kTaps - 1) * D::kStep, kRows = kTileH + (H::kTaps - 1) * H::kStep;
constexpr int kSubPitch = ceil_div(kTileW + W::kHigh - W::kLow, kRun);
constexpr int kChunkPitch = kPlanes * kRows * kRowPitch;
constexpr int kInputVectors = kChunks * kChunkPitch;
constexpr int kTapVectors = kChunks * kColumns;
constexpr int kWeightVectors = D::kTaps * H::kTaps * W::kSize * kTapVectors;
constexpr int kStageVectors = kInputVectors + kWeightVectors;
static_assert(kRowPitch >= kRun * kSubPitch);

// A load task is kChunk channels at kLoad positions. If a tile spans whole rows, its halo along w stays zero.
constexpr int kFirstLoad = kWholeRows ? 0 : floor_div(W::kLow, kLoad);
constexpr int kRowLoads = (kWholeRows ? kTileW / kLoad : -floor_div(-kTileW - W::kHigh, kLoad)) - kFirstLoad;
constexpr int kTasks = kChunks * kPlanes * kRows * kRowLoads, kRounds = ceil_div(kTasks, kThreads);

struct Params {
  const T* x;
  const uint4* packed;
  const T* bias;
  T* y;
  Extent out_stride;
  int in_d, in_h, in_w, in_volume, out_d, out_h, out_w, items;
  Divisor tiles_d, tiles_h, tiles_w, groups, width, height;
};

struct Item {
  int n, group, pass, d, h, w;

  __device__ Item(const Params& p, int index) {
    pass = index % kPasses;
    index /= kPasses;
    w = p.tiles_w.peel(index) * kTileW;
    h = p.tiles_h.peel(index) * kTileH;
    d = p.tiles_d.peel(index) * kGroupsD;
    group = p.groups.peel(index);
    n = index;
  }
};

struct Pass {
  int first_column, phase_h, phase_d;

  __device__ explicit Pass(unsigned pass)
      : first_column(pass % kColumnBlocks * kColumns),
        phase_h(pass / kColumnBlocks % H::kPhases),
        phase_d(pass / kColumnBlocks / H::kPhases) {}
};

struct Column {
  int channel, fold_h, fold_d;

  __device__ explicit Column(unsigned column)
      : channel(column % kOutChannels),
        fold_h(column / kOutChannels % H::kFold),
        fold_d(column / kOutChannels / H::kFold) {}
  __device__ bool exists() const {
    return kColumnBlocks * kColumns == D::kFold * H::kFold * kOutChannels || fold_d < D::kFold;
  }
};

// The kernel index of a phase's `j`th tap, or -1 where a folded phase lacks it.
template <class Axis>
__device__ int tap_index(int phase, int fold, int j) {
  const int at = phase + fold + Axis::kPadding - (Axis::first(phase) + j * Axis::kStep) * Axis::kStride;
  return at >= 0 && at % Axis::kDilation == 0 && at / Axis::kDilation < Axis::kSize ? at / Axis::kDilation : -1;
}

// Lays the weights out as the stages that the main kernel copies: [group][pass][slab][tap][chunk][column].
__global__ void __launch_bounds__(128) pack_weights(const T* weight, uint4* packed, int vectors) {
  release_dependents();
  const int index = blockIdx.x * 128 + threadIdx.x;
  if (index >= vectors) return;
  unsigned rest = index;
  const auto peel = [&](unsigned size) {
    const int part = rest % size;
    rest /= size;
    return part;
  };
  const int local = peel(kColumns), chunk = peel(kChunks), kw = peel(W::kSize), jh = peel(H::kTaps),
            jd = peel(D::kTaps);
  const int first = (peel(kSlabs) * kChunks + chunk) * kChunk;
  const Pass pass(peel(kPasses));
  const Column column(pass.first_column + local);
  const int kd = tap_index<D>(pass.phase_d, column.fold_d, jd), kh = tap_index<H>(pass.phase_h, column.fold_h, jh);
  const int tap = (kd * H::kSize + kh) * W::kSize + kw;

  Packed<T, kChunk> vector;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    vector.word[word] = depth_word<T>([&](int i) {
      const int c = first + word * kChunk / 4 + i;
      const int64_t filter = (int64_t(rest) * kInChannels + c) * kOutChannels + column.channel;
      const bool real = column.exists() && kd >= 0 && kh >= 0 && c < kInChannels;
      return real ? Packed<T, 1>::load(weight + filter * (D::kSize * H::kSize * W::kSize) + tap) : Packed<T, 1>{};
    });
  vector.store(reinterpret_cast<T*>(packed + index));
}

// One thread's share of a slab of input, between global and shared memory.
struct Slab {
  Packed<T, kLoad> channels[kRounds][kChunk];

  struct Task {
    int w, row, plane, chunk;
    bool exists;

    __device__ explicit Task(int round) {
      const unsigned index = round * kThreads + threadIdx.x;
      w = (int(index % kRowLoads) + kFirstLoad) * kLoad;
      row = index / kRowLoads % kRows;
      plane = index / (kRowLoads * kRows) % kPlanes;
      chunk = index / (kRowLoads * kRows * kPlanes);
      exists = (round + 1) * kThreads <= kTasks || index < kTasks;
    }
  };

  __device__ __forceinline__ void fetch(const Params& p, const Item& item, int slab) {
    const Pass pass(item.pass);
    const int d0 = item.d + D::first(pass.phase_d), h0 = item.h + H::first(pass.phase_h);
    const T* image = p.x + (int64_t(item.n) * p.groups.value + item.group) * kInChannels * p.in_volume;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Task task(round);
      const int d = d0 + task.plane, h = h0 + task.row, w = item.w + task.w;
      const int at = kFlat ? h * kTileW + w : (d * p.in_h + h) * p.in_w + w;
      const bool inside =
          task.exists && (kFlat ? at < p.in_volume : within(d, p.in_d) && within(h, p.in_h) && within(w, p.in_w));
      const int first = (slab * kChunks + task.chunk) * kChunk;
      const T* from = image + int64_t(first) * p.in_volume + at;
#pragma unroll
      for (int c = 0; c < kChunk; ++c, from += p.in_volume) {
        channels[round][c] = {};
        if (inside && (kInChannels % (kChunks * kChunk) == 0 || first + c < kInChannels))
          channels[round][c] = Packed<T, kLoad>::load(from);
      }
    }
  }

  __device__ __forceinline__ void deposit(uint4* tile) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Task task(round);
      uint4* row = tile + task.chunk * kChunkPitch + (task.plane * kRows + task.row) * kRowPitch;
#pragma unroll
      for (int i = 0; i < kLoad; ++i) {
        const unsigned cell = task.w + i - W::kLow;
        const auto word = [&](int index) { return transposed_word(channels[round], index, i); };
        if (task.exists && cell < kTileW + W::kHigh - W::kLow)
          row[cell % kRun * kSubPitch + cell / kRun] = make_uint4(word(0), word(1), word(2), word(3));
      }
    }
  }
};

struct Sums {
  float of[kRun][W::kStride][kColumns / 2];

  __device__ __forceinline__ void start(const Params& p, const Item& item) {
#pragma unroll
    for (int r = 0; r < kColumns / 2; ++r) {
      const Column column(Pass(item.pass).first_column + r / 4 * 8 + threadIdx.x % 4 * 2 + r % 2);
      const float bias = p.bias ? widen(p.bias[item.group * kOutChannels + column.channel]) : 0.f;
#pragma unroll
      for (int i = 0; i < kRun * W::kStride; ++i) of[i / W::kStride][i % W::kStride][r] = bias;
    }
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kRun * W::kStride; ++i) Product::pin(of[i / W::kStride][i % W::kStride]);
  }

  // Adds one row of taps. `rows` is the warpgroup's part of the tile, already shifted along d and h.
  __device__ __forceinline__ void add(const uint4* rows, const uint4* weights) {
    Product::begin();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2)
#pragma unroll
      for (int kw = 0; kw < W::kSize; ++kw)
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const int cell = i + W::offset(kw) - W::kLow;
          const Operand<kRowPitch, kChunkPitch> a{rows + chunk * kChunkPitch + cell % kRun * kSubPitch + cell / kRun};
          const Operand<8, kColumns> b{weights + kw * kTapVectors + chunk * kColumns};
          Product::multiply(of[i][W::phase(kw)], a, b);
        }
    Product::commit();
  }

  __device__ __forceinline__ void store(const Params& p, const Item& item) const {
    const Pass pass(item.pass);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    T* image = p.y + item.n * p.out_stride.n + item.group * kOutChannels * p.out_stride.c;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int d = item.d + warp / (4 * kGroupsH), h = item.h + warp % (4 * kGroupsH) * 2 + half,
          w = item.w + lane / 4 * kRun;
      if (kFlat) {
        d = h * kTileW + w;
        w = p.width.peel(d);
        h = p.height.peel(d);
      }
      const int od = d * D::kStride + pass.phase_d, oh = h * H::kStride + pass.phase_h, ow = w * W::kStride;
      T* cell = image + od * p.out_stride.d + oh * p.out_stride.h + ow * p.out_stride.w;
#pragma unroll
      for (int j = 0; j < kColumns / 4; ++j) {
        const Column column(pass.first_column + j / 2 * 8 + lane % 4 * 2 + j % 2);
        const bool inside = column.exists() && od + column.fold_d < p.out_d && oh + column.fold_h < p.out_h;
        T* to =
            cell + column.channel * p.out_stride.c + column.fold_d * p.out_stride.d + column.fold_h * p.out_stride.h;
        float run[kRun * W::kStride];
#pragma unroll
        for (int i = 0; i < kRun * W::kStride; ++i)
          run[i] = of[i / W::kStride][i % W::kStride][j / 2 * 4 + half * 2 + j % 2];
#pragma unroll
        for (int i = 0; i < kRun * W::kStride; i += kStore)
          if (inside && ow + i < p.out_w)
            Packed<T, kStore>::round(run + i).store(to + (kStore > 1 ? i : i * p.out_stride.w));
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) transpose_gemm(const Params p) {
  extern __shared__ uint4 stages[];
  if (kWholeRows && W::kHigh - W::kLow + (W::kLow != 0) > 0) {
    for (int i = threadIdx.x; i < 2 * kInputVectors; i += kThreads)
      stages[i / kInputVectors * kStageVectors + i % kInputVectors] = make_uint4(0, 0, 0, 0);
    __syncthreads();
  }

  // A stage that already holds the right weights keeps them.
  int held = -1, held_before = -1;
  const auto fetch_weights = [&](const Item& item, int slab, uint4* stage) {
    const int wanted = (item.group * kPasses + item.pass) * kSlabs + slab;
    if (wanted != held_before) {
      const uint4* from = p.packed + int64_t(wanted) * kWeightVectors + threadIdx.x;
#pragma unroll
      for (int i = 0; i < kWeightVectors; i += kThreads)
        if (i + kThreads <= kWeightVectors || i + threadIdx.x < kWeightVectors)
          copy_async(stage + kInputVectors + i + threadIdx.x, from + i);
    }
    held_before = held;
    held = wanted;
  };

  Slab slab;
  Item item(p, blockIdx.x);
  slab.fetch(p, item, 0);
  await_predecessor();
  fetch_weights(item, 0, stages);
  slab.deposit(stages);

  // The shuffle tells the compiler that this is the same across a warp, which keeps descriptors in uniform registers.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int own_rows = (warpgroup / kGroupsH * kRows + warpgroup % kGroupsH * 8) * kRowPitch;
  int parity = 0;
  for (int index = blockIdx.x; index < p.items; index += gridDim.x) {
    const Item next(p, index + gridDim.x);
    const Pass pass(item.pass);
    Sums sums;
    sums.start(p, item);
#pragma unroll 1
    for (int s = 0; s < kSlabs; ++s, parity ^= 1) {
      // Past the barrier this stage is complete, and every warp is done with the other.
      await_copies();
      Product::publish();
      __syncthreads();
      const uint4* stage = stages + parity * kStageVectors;
      uint4* other = stages + (parity ^ 1) * kStageVectors;
      const bool last = s == kSlabs - 1, more = !last || index + gridDim.x < p.items;

      sums.pin();
#pragma unroll
      for (int tap = 0; tap < D::kTaps * H::kTaps; ++tap) {
        const int jd = tap / H::kTaps, jh = tap % H::kTaps;
        if (jd < D::count(pass.phase_d) && jh < H::count(pass.phase_h))
          sums.add(stage + own_rows + (jd * D::kStep * kRows + jh * H::kStep) * kRowPitch,
                   stage + kInputVectors + tap * W::kSize * kTapVectors);
        // The first row of taps keeps the tensor cores busy while the loads are issued.
        if (tap == 0 && more) {
          const Item ahead = last ? next : item;
          slab.fetch(p, ahead, last ? 0 : s + 1);
          fetch_weights(ahead, last ? 0 : s + 1, other);
        }
      }
      if (more && !last) slab.deposit(other);
      Product::await();
      sums.pin();
    }
    sums.store(p, item);
    if (index + gridDim.x < p.items) slab.deposit(stages + parity * kStageVectors);
    item = next;
  }
}

struct Tiles {
  int64_t d, h, w, blocks;
};

}  // namespace

KG_LAUNCHER launch(const Call* call, const Tiles* tiles, const T* x, const T* weight, const T* bias, T* y,
                   uint4* packed, cudaStream_t stream) {
  const Extent in = call->in.size, out = call->out.size;
  const int groups = in.c / kInChannels, vectors = groups * kPasses * kSlabs * kWeightVectors;
  const int items = in.n * groups * tiles->d * tiles->h * tiles->w * kPasses;
  const Params params{x,
                      packed,
                      bias,
                      y,
                      call->out.stride,
                      int(in.d),
                      int(in.h),
                      int(in.w),
                      int(in.d * in.h * in.w),
                      int(out.d),
                      int(out.h),
                      int(out.w),
                      items,
                      Divisor(tiles->d),
                      Divisor(tiles->h),
                      Divisor(tiles->w),
                      Divisor(groups),
                      Divisor(in.w),
                      Divisor(in.h)};
  constexpr int kSharedBytes = 2 * kStageVectors * sizeof(uint4);
  allow_shared(transpose_gemm, kSharedBytes);
  pack_weights<<<ceil_div(vectors, 128), 128, 0, stream>>>(weight, packed, vectors);
  launch_dependent<kHopper>(transpose_gemm, tiles->blocks, kThreads, kSharedBytes, stream, params);
  return launch_error();
}
