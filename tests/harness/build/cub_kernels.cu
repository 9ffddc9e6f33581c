// Each of CUB's emulated primitives, on a block whose last warp is not full. Every result is a row of `y`.
#include <cub/cub.cuh>

constexpr int kThreads = 80, kItems = 2;

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Carry {
  float sum;
  __device__ float operator()(float total) { return (sum += total) - total; }
};

__global__ void primitives(const float* x, float* y) {
  using Reduce = cub::BlockReduce<float, 40, cub::BLOCK_REDUCE_RAKING, 2>;
  using Pair = cub::KeyValuePair<int, float>;
  using Scan = cub::BlockScan<float, 40, cub::BLOCK_SCAN_RAKING, 2>;
  __shared__ union {
    Reduce::TempStorage reduce;
    Scan::TempStorage scan;
  } storage;
  __shared__ typename cub::WarpReduce<float, 16>::TempStorage reductions[kThreads / 16];
  __shared__ typename cub::WarpScan<float, 8>::TempStorage scans[kThreads / 8];
  const int thread = threadIdx.y * 40 + threadIdx.x;
  const auto put = [&](float value) {
    y[thread] = value, y += kThreads;
    __syncthreads();
  };
  float value = x[thread], result, total, items[kItems];

  put(Reduce(storage.reduce).Sum(value));
  put(Reduce(storage.reduce).Reduce(value, Larger(), 35));
  put(cub::BlockReduce<Pair, 40, cub::BLOCK_REDUCE_RAKING, 2>().Reduce(Pair(thread, value), cub::ArgMax()).key);
  put(cub::WarpReduce<float, 16>(reductions[thread / 16]).Sum(value, 11));
  cub::WarpScan<float, 8>(scans[thread / 8]).ExclusiveSum(value, result, total);
  put(result), put(total);
  Scan(storage.scan).InclusiveScan(value, result, Larger());
  put(result);
  Scan(storage.scan).ExclusiveScan(value, result, 3.f, cuda::std::plus<>(), total);
  put(result), put(total);

  cub::BlockLoad<float, 40, kItems, cub::BLOCK_LOAD_STRIPED, 2>().Load(x, items, 150, -1.f);
  put(items[1]);
  put(Reduce(storage.reduce).Sum(items));
  Carry carry{5};
  for (int tile = 0; tile < 2; ++tile, y += kThreads * kItems) {
    cub::BlockLoad<float, 40, kItems, cub::BLOCK_LOAD_TRANSPOSE, 2>().Load(x + tile * kThreads * kItems, items);
    Scan(storage.scan).InclusiveSum(items, items, carry);
    cub::BlockStore<float, 40, kItems, cub::BLOCK_STORE_DIRECT, 2>().Store(y, items, 160 - 7 * tile);
  }
}

extern "C" void run(const float* x, float* y) { primitives<<<1, dim3(40, 2)>>>(x, y); }
