// The gradients of a depthwise convolution's weights and bias, on the walk of primitives/march.cuh.
//
// The slots hold the output's gradient, and a thread keeps one sum for each tap through all its spots. Where the taps
// outnumber its registers, blocks share them out along d and h. Each block writes one part of every sum, and a second
// kernel adds the parts in a fixed order. It is bound as the forward pass is.
#include "depthwise/filters.cuh"
#include "depthwise/weight_sums.cuh"

namespace {

constexpr int kOwnTaps = kWeights ? D::kSize * H::kSize * W::kSize : 0;
constexpr int kValues = (kOwnTaps + kBias) * kFilters;
constexpr int kSplitsD = ceil_div(D::kWhole, D::kSize), kSplitsH = ceil_div(H::kWhole, H::kSize);
constexpr int kSplits = kWeights ? kSplitsD * kSplitsH : 1;
constexpr int kFilterSums = D::kWhole * H::kWhole * W::kSize + 1;
constexpr int kBatch = 64 / sizeof(Sum<T>);  // Values that pass through shared memory together.

struct Params {
  const T *x, *dy;
  Sum<T>* parts;
  Grid grid;
};

struct Loaded {
  Planes planes;
  Target::Raw gradient;
};

// `values` is [tap or bias][filter].
__device__ __forceinline__ void add_spot(const Params& p, int group, int index, int first_kd, int first_kh,
                                         Sum<T> (&values)[kValues]) {
  Spot spot(p.grid, index);
  spot.shift_d = first_kd * D::kDilation * D::kLattice;
  const int h = spot.h.in + first_kh * H::kDilation * H::kLattice;
  const Source x(p.x, p.grid.in, spot.n, first_channel<In>(group), h, spot.w.in);
  const Target dy(p.dy, p.grid.out, spot.n, first_channel<Out>(group), spot.h.out, spot.w.out);
  Slots gradients;
  gradients.reset([](int, int, int) { return 0; });

  const auto fetch = [&](int step, Loaded& loaded) {
    loaded.planes.load(x, spot, step);
    dy.load(spot.target_plane(step, D::kWarmUp), step + D::kWarmUp < spot.end, loaded.gradient);
  };
  march<Loaded>(spot.begin - D::kWarmUp, spot.end, fetch, [&](int step, const Loaded& loaded) {
    Target::Values newest;
    loaded.gradient.widen(newest);
    gradients.advance([&](int i, int j, int c) { return newest[i][j][c]; });
    if (kBias) each_target([&](int i, int j, int c) { values[kBias * (kOwnTaps * kFilters + c)] += newest[i][j][c]; });
#pragma unroll
    for (int back = 0; back < (kWeights ? D::kStep : 0); ++back) {
      Source::Values window;
      loaded.planes.back[back].widen(window);
      if (kSkips && !within(spot.source_plane(step, back), p.grid.in.d)) continue;
#pragma unroll
      for (int kd = 0; kd < D::kSize; ++kd) {
        if (plane_of(kd) != back || (kSkips && !within(step + slot_of(kd) - spot.begin, spot.end - spot.begin)))
          continue;
#pragma unroll
        for (int kh = 0; kh < H::kSize; ++kh)
          each_product(kh, window, gradients.of[slot_of(kd)], [&](int kw, int f, Sum<T> value, Sum<T> gradient) {
            values[((kd * H::kSize + kh) * W::kSize + kw) * kFilters + f] += value * gradient;
          });
      }
    }
  });
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) depthwise_weight_parts(const Params p) {
  __shared__ Sum<T> shares[kBatch][kThreads + 1];
  release_dependents();
  int part = blockIdx.x / kSplits;
  const int split = blockIdx.x % kSplits, first_kd = split / kSplitsH * D::kSize,
            first_kh = split % kSplitsH * H::kSize;
  const int first_group = p.grid.channel_blocks.peel(part) * kLanes, group = first_group + threadIdx.x % kLanes;

  Sum<T> values[kValues] = {};
  if (group < p.grid.groups)
    for (int index = part * kSpots + threadIdx.x / kLanes; index < p.grid.spots; index += p.grid.parts * kSpots)
      add_spot(p, group, index, first_kd, first_kh, values);

  Sum<T>* own = p.parts + (int64_t(part) * p.grid.groups + first_group) * kFilters * kFilterSums;
#pragma unroll
  for (int first = 0; first < kValues; first += kBatch) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i < kValues) shares[i][threadIdx.x] = values[first + i];
    __syncthreads();
#pragma unroll 1
    for (unsigned task = threadIdx.x; task < kBatch * kLanes; task += kThreads) {
      const unsigned lane = task / kBatch, value = first + task % kBatch, tap = value / kFilters;
      const int kd = first_kd + tap / (H::kSize * W::kSize), kh = first_kh + tap / W::kSize % H::kSize;
      const bool exists = tap < kOwnTaps ? kd < D::kWhole && kh < H::kWhole : value < kValues && split == 0;
      if (!exists || first_group + lane >= p.grid.groups) continue;
      Sum<T> chains[4] = {};
#pragma unroll 16
      for (int i = 0; i < kSpots; ++i) chains[i % 4] += shares[task % kBatch][i * kLanes + lane];
      const int sum = tap < kOwnTaps ? (kd * H::kWhole + kh) * W::kSize + tap % W::kSize : kFilterSums - 1;
      own[(lane * kFilters + value % kFilters) * kFilterSums + sum] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    }
  }
}

struct Totals {
  WeightSums sums;
  const Sum<T>* parts;
  int count;
};

constexpr int kBlockSums = 8, kSlices = kGeneralThreads / kBlockSums;

__global__ void __launch_bounds__(kGeneralThreads) depthwise_weight_totals(const Totals p) {
  __shared__ Sum<T> shares[kSlices][kBlockSums];
  __shared__ bool doubtful[kBlockSums];
  const int own = threadIdx.x % kBlockSums, slice = threadIdx.x / kBlockSums, sum = blockIdx.x * kBlockSums + own;
  const int64_t sums = p.sums.count();
  T* place = sum < sums ? p.sums.place(sum) : nullptr;
  await_predecessor();
  Sum<T> total = 0;
#pragma unroll 8
  for (int part = slice; part < (place ? p.count : 0); part += kSlices) total += p.parts[part * sums + sum];
  shares[slice][own] = total;
  __syncthreads();
  if (slice == 0) {
    for (int i = 1; i < kSlices; ++i) total += shares[i][own];
    if (place) *place = narrow<T>(total);
    doubtful[own] = isnan(total);
  }
  __syncthreads();
  // The stencil multiplies by zeros where a tile overhangs, which would spread a NaN or an infinity to other taps.
#pragma unroll 1
  for (int i = 0; i < kBlockSums; ++i)
    if (doubtful[i]) p.sums.compute(blockIdx.x * kBlockSums + i);
}

struct Settings {
  Walk walk;
  Windows windows;
};

}  // namespace

KG_LAUNCHER launch(const Call* call, const Settings* settings, const T* x, const T* dy, T* weight_gradient,
                   T* bias_gradient, Sum<T>* parts, cudaStream_t stream) {
  const Params params{x, dy, parts, Grid(*call, settings->walk)};
  const WeightSums sums{x, dy, weight_gradient, bias_gradient, call->in, call->out, settings->windows};
  const int blocks = params.grid.channel_blocks.value * params.grid.parts * kSplits;
  depthwise_weight_parts<<<blocks, kThreads, 0, stream>>>(params);
  launch_dependent<kHopper>(depthwise_weight_totals, ceil_div(sums.count(), kBlockSums), kGeneralThreads, 0, stream,
                            Totals{sums, parts, params.grid.parts});
  return launch_error();
}
