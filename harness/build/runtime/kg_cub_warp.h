// CUB's operators, and its reductions and scans over a warp.
#pragma once

#include "kg_runtime.h"

namespace kg_emu {

struct Plus {
  template <class A, class B>
  auto operator()(const A& a, const B& b) const {
    return a + b;
  }
};
struct Times {
  template <class A, class B>
  auto operator()(const A& a, const B& b) const {
    return a * b;
  }
};
struct Larger {
  template <class A, class B>
  std::common_type_t<A, B> operator()(const A& a, const B& b) const {
    return a < b ? b : a;
  }
};
struct Smaller {
  template <class A, class B>
  std::common_type_t<A, B> operator()(const A& a, const B& b) const {
    return b < a ? b : a;
  }
};

// The lanes that work together. A warp holds several such groups only if their size is a power of two.
template <int kLanes>
struct LogicalWarp {
  const int lane = kLanes & (kLanes - 1) ? lane_id() : lane_id() % kLanes, first = lane_id() - lane;

  // Returns the value of the lane `source`, or its own if there is no such lane. It may be of any size.
  template <class T>
  T from(int source, const T& value) const {
    struct Operands {
      T value, result;
      int source;
    } mine{value, value, first + (source >= 0 && source < kLanes ? source : lane)};
    warp_operation(~0u >> (32 - kLanes) << first, &mine, [](void* const* lanes) {
      for (int each = 0; each < 32; ++each)
        if (auto* to = static_cast<Operands*>(lanes[each]); to && lanes[to->source])
          to->result = static_cast<Operands*>(lanes[to->source])->value;
    });
    return mine.result;
  }

  // Only the first lane gets the result, as in CUB.
  template <class T, class Op>
  T reduce(T value, Op op, int count) const {
    for (int step = 1; step < kLanes; step *= 2) {
      const T other = from(lane + step, value);
      if (lane + step < min(count, kLanes)) value = op(value, other);
    }
    return value;
  }

  template <class T, class Op>
  T scan(T value, Op op) const {
    for (int step = 1; step < kLanes; step *= 2) {
      const T other = from(lane - step, value);
      if (lane >= step) value = op(other, value);
    }
    return value;
  }
};

}  // namespace kg_emu

namespace cuda {
template <class = void>
struct maximum : kg_emu::Larger {};
template <class = void>
struct minimum : kg_emu::Smaller {};
namespace std {
template <class = void>
struct plus : kg_emu::Plus {};
template <class = void>
struct multiplies : kg_emu::Times {};
}  // namespace std
}  // namespace cuda

namespace cub {

using Sum = kg_emu::Plus;
using Max = kg_emu::Larger;
using Min = kg_emu::Smaller;

template <class Key, class Value>
struct KeyValuePair {
  Key key;
  Value value;
  KeyValuePair() = default;
  KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
};

// Of equal values, the smaller key wins.
struct ArgMax {
  template <class Pair>
  Pair operator()(const Pair& a, const Pair& b) const {
    return b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};
struct ArgMin {
  template <class Pair>
  Pair operator()(const Pair& a, const Pair& b) const {
    return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

template <class T, int kLanes = 32>
class WarpReduce {
  const kg_emu::LogicalWarp<kLanes> warp{};

 public:
  struct TempStorage {};
  WarpReduce(TempStorage&) {}

  template <class Op>
  T Reduce(T value, Op op, int count = kLanes) {
    return warp.reduce(value, op, count);
  }
  T Sum(T value, int count = kLanes) { return Reduce(value, kg_emu::Plus(), count); }
};

template <class T, int kLanes = 32>
class WarpScan {
  const kg_emu::LogicalWarp<kLanes> warp{};

 public:
  struct TempStorage {};
  WarpScan(TempStorage&) {}

  T Broadcast(T value, unsigned source) { return warp.from(source, value); }

  template <class Op>
  void InclusiveScan(T value, T& result, Op op, T& total) {
    result = warp.scan(value, op);
    total = Broadcast(result, kLanes - 1);
  }
  // The total leaves out the initial value.
  template <class Op>
  void ExclusiveScan(T value, T& result, T initial, Op op, T& total) {
    InclusiveScan(value, value, op, total);
    value = warp.from(warp.lane - 1, value);
    result = warp.lane ? T(op(initial, value)) : initial;
  }

  template <class Op>
  void InclusiveScan(T value, T& result, Op op) {
    result = warp.scan(value, op);
  }
  template <class Op>
  void ExclusiveScan(T value, T& result, T initial, Op op) {
    ExclusiveScan(value, result, initial, op, value);
  }
  void InclusiveSum(T value, T& result) { InclusiveScan(value, result, kg_emu::Plus()); }
  void InclusiveSum(T value, T& result, T& total) { InclusiveScan(value, result, kg_emu::Plus(), total); }
  void ExclusiveSum(T value, T& result) { ExclusiveSum(value, result, value); }
  void ExclusiveSum(T value, T& result, T& total) { ExclusiveScan(value, result, T(), kg_emu::Plus(), total); }
};

}  // namespace cub
