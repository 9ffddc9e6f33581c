// CUB's reductions, scans, loads and stores over a block. Code that needs more of CUB does not build.
#pragma once

#include "kg_cub_warp.h"

namespace kg_emu {

// A value for each warp, in memory that needs no constructor.
template <class T, int kThreads>
struct WarpValues {
  static constexpr int kWarps = (kThreads + 31) / 32;
  alignas(T) char bytes[kWarps + 1][sizeof(T)];  // The last is for the block.

  T& operator[](int warp) { return *reinterpret_cast<T*>(bytes[min(warp, kWarps)]); }

  // For a primitive that is given no storage.
  template <class Owner>
  static WarpValues& own() {
    __shared__ WarpValues values;
    return values;
  }
};

// A thread's items: one value, or an array.
template <class T>
struct Items {
  T* first;
  int count = 1;
  Items(T& value) : first(&value) {}
  template <int kCount>
  Items(T (&values)[kCount]) : first(values), count(kCount) {}
};

template <class T>
struct InputItems {
  T one{};
  const T* several = nullptr;
  template <class U, class = std::enable_if_t<std::is_convertible_v<U, T>>>
  InputItems(U value) : one(value) {}
  template <int kCount>
  InputItems(const T (&values)[kCount]) : several(values) {}
  T operator[](int item) const { return several ? several[item] : one; }
};

// Says where a thread's items lie in a tile. The algorithms that transpose have a barrier, on which code may count.
template <int kThreads, int kItems, bool kIsStriped, bool kHasBarrier>
struct Tile {
  struct TempStorage {};

  template <class Move>
  static void each(int count, Move move) {
    for (int item = 0; item < kItems; ++item)
      if (const int at = kIsStriped ? item * kThreads + running : running * kItems + item; at < count) move(item, at);
  }
  static void barrier() {
    if (kHasBarrier) __syncthreads();
  }
};

}  // namespace kg_emu

namespace cub {

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE
};

// As in CUB, only the first thread gets the result, and the storage needs a barrier before it is used again.
template <class T, int kX, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int kY = 1, int kZ = 1>
class BlockReduce {
  static constexpr int kThreads = kX * kY * kZ;

 public:
  using TempStorage = kg_emu::WarpValues<T, kThreads>;
  BlockReduce(TempStorage& storage = TempStorage::template own<BlockReduce>()) : totals(storage) {}

  template <class Op>
  T Reduce(T value, Op op, int count = kThreads) {
    const int thread = kg_emu::running;
    count = min(count, kThreads);
    value = kg_emu::LogicalWarp<32>().reduce(value, op, count - thread / 32 * 32);
    if (thread % 32 == 0) totals[thread / 32] = value;
    __syncthreads();
    for (int warp = 1; thread == 0 && warp * 32 < count; ++warp) value = op(value, totals[warp]);
    return value;
  }
  template <int kItems, class Op>
  T Reduce(T (&items)[kItems], Op op) {
    T value = items[0];
    for (int item = 1; item < kItems; ++item) value = op(value, items[item]);
    return Reduce(value, op);
  }
  T Sum(T value, int count = kThreads) { return Reduce(value, kg_emu::Plus(), count); }
  template <int kItems>
  T Sum(T (&items)[kItems]) {
    return Reduce(items, kg_emu::Plus());
  }

 private:
  TempStorage& totals;
};

template <class T, int kX, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int kY = 1, int kZ = 1>
class BlockScan {
  static constexpr int kThreads = kX * kY * kZ;
  using In = kg_emu::InputItems<T>;
  using Out = kg_emu::Items<T>;
  using Plus = kg_emu::Plus;

 public:
  using TempStorage = kg_emu::WarpValues<T, kThreads>;
  BlockScan(TempStorage& storage = TempStorage::template own<BlockScan>()) : totals(storage) {}

  // A total leaves out the initial value. A callback gets the total in the first warp, and gives the initial value.
  template <class Op>
  void InclusiveScan(In in, Out out, Op op) {
    scan<true>(in, out, op, nullptr);
  }
  template <class Op>
  void InclusiveScan(In in, Out out, Op op, T& total) {
    total = scan<true>(in, out, op, nullptr);
  }
  template <class Op, class Callback>
  void InclusiveScan(In in, Out out, Op op, Callback& callback) {
    scan<true>(in, out, op, &callback);
  }

  template <class Op>
  void ExclusiveScan(In in, Out out, T initial, Op op, T& total) {
    const auto callback = [initial](T) { return initial; };
    total = scan<false>(in, out, op, &callback);
  }
  template <class Op>
  void ExclusiveScan(In in, Out out, T initial, Op op) {
    ExclusiveScan(in, out, initial, op, initial);
  }
  template <class Op, class Callback, class = std::enable_if_t<!std::is_convertible_v<Op, T>>>
  void ExclusiveScan(In in, Out out, Op op, Callback& callback) {
    scan<false>(in, out, op, &callback);
  }

  void InclusiveSum(In in, Out out) { InclusiveScan(in, out, Plus()); }
  template <class TotalOrCallback>
  void InclusiveSum(In in, Out out, TotalOrCallback& last) {
    InclusiveScan(in, out, Plus(), last);
  }
  void ExclusiveSum(In in, Out out) { ExclusiveScan(in, out, T(), Plus()); }
  void ExclusiveSum(In in, Out out, T& total) { ExclusiveScan(in, out, T(), Plus(), total); }
  template <class Callback>
  void ExclusiveSum(In in, Out out, Callback& callback) {
    ExclusiveScan(in, out, Plus(), callback);
  }

 private:
  TempStorage& totals;

  // Returns the total. `callback` points to one, or is nullptr.
  template <bool kIsInclusive, class Op, class Callback>
  T scan(In in, Out out, Op op, Callback callback) {
    const int thread = kg_emu::running;
    const kg_emu::LogicalWarp<32> lanes{};
    T mine = in[0], sum{};
    bool has_sum = false;
    const auto add = [&](T value) { sum = has_sum ? T(op(sum, value)) : value, has_sum = true; };

    for (int item = 1; item < out.count; ++item) mine = op(mine, in[item]);
    mine = lanes.scan(mine, op);
    if (lanes.lane == 31 || thread == kThreads - 1) totals[thread / 32] = mine;
    const T earlier_lanes = lanes.from(lanes.lane - 1, mine);
    __syncthreads();
    T total = totals[0];
    for (int warp = 1; warp < totals.kWarps; ++warp) total = op(total, totals[warp]);
    if constexpr (std::is_pointer_v<Callback>) {
      if (thread < 32) {
        const T initial = (*callback)(total);
        if (thread == 0) totals[totals.kWarps] = initial;
      }
      __syncthreads();
      add(totals[totals.kWarps]);
    }
    for (int warp = 0; warp < thread / 32; ++warp) add(totals[warp]);
    if (lanes.lane) add(earlier_lanes);
    __syncthreads();  // CUB's usual scan has a second barrier too.
    for (int item = 0; item < out.count; ++item) {
      const T before = sum;
      add(in[item]);
      out.first[item] = kIsInclusive ? sum : before;
    }
    return total;
  }
};

template <class T, int kX, int kItems, BlockLoadAlgorithm kHow = BLOCK_LOAD_DIRECT, int kY = 1, int kZ = 1>
struct BlockLoad {
  using Tile = kg_emu::Tile<kX * kY * kZ, kItems, kHow == BLOCK_LOAD_STRIPED, kHow == BLOCK_LOAD_TRANSPOSE>;
  using TempStorage = typename Tile::TempStorage;
  BlockLoad(const TempStorage& = {}) {}

  template <class Iterator>
  void Load(Iterator from, T (&items)[kItems], int count = INT_MAX) {
    Tile::each(count, [&](int item, int at) { items[item] = from[at]; });
    Tile::barrier();
  }
  template <class Iterator, class Default>
  void Load(Iterator from, T (&items)[kItems], int count, Default outside) {
    for (T& item : items) item = outside;
    Load(from, items, count);
  }
};

template <class T, int kX, int kItems, BlockStoreAlgorithm kHow = BLOCK_STORE_DIRECT, int kY = 1, int kZ = 1>
struct BlockStore {
  using Tile = kg_emu::Tile<kX * kY * kZ, kItems, kHow == BLOCK_STORE_STRIPED, kHow == BLOCK_STORE_TRANSPOSE>;
  using TempStorage = typename Tile::TempStorage;
  BlockStore(const TempStorage& = {}) {}

  template <class Iterator>
  void Store(Iterator to, T (&items)[kItems], int count = INT_MAX) {
    Tile::barrier();
    Tile::each(count, [&](int item, int at) { to[at] = items[item]; });
  }
};

}  // namespace cub
