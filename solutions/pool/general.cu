// Average pooling, or with kScatters its input gradient, for any arguments. A thread gathers one element.
#include "epilogue/visitor.cuh"
#include "pool/divisor.cuh"
#include "primitives/window.cuh"

namespace {

// The sources that target `at` reads.
__device__ Range sources(const Counted& axis, int64_t at, int64_t extent) {
  const int64_t start = kScatters ? at + axis.before - axis.size + 1 : at * axis.stride - axis.before;
  const int64_t begin = start > 0 ? start : 0;
  const int64_t end = kScatters ? (at + axis.before) / axis.stride + 1 : start + axis.size;
  return {kScatters ? ceil_div(begin, axis.stride) : begin, end < extent ? end : extent};
}

__global__ void __launch_bounds__(kGeneralThreads)
    pool_general(const T* source, T* target, Tensor in, Tensor out, Divisors by) {
  const auto divisor = [&](const Extent& at) {
    return Sum<T>(by.constant * by.d.count(at.d) * by.h.count(at.h) * by.w.count(at.w));
  };
  each_element(out, [&](const Extent& at) {
    const Range d = sources(by.d, at.d, in.size.d), h = sources(by.h, at.h, in.size.h),
                w = sources(by.w, at.w, in.size.w);
    Extent from = at;
    Sum<T> sum = 0;
    for (from.d = d.begin; from.d < d.end; ++from.d)
      for (from.h = h.begin; from.h < h.end; ++from.h) {
        Sum<T> row = 0;
        for (from.w = w.begin; from.w < w.end; ++from.w)
          row += widen(source[offset_of(from, in.stride)]) / (kScatters ? divisor(from) : 1);
        sum += row;
      }
    target[offset_of(at, out.stride)] = narrow<T>(Visitor::finish(sum / (kScatters ? 1 : divisor(at)), at, out.size));
  });
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const Divisors* divisors, const Operands* o, cudaStream_t stream) {
  start<pool_general>(general_blocks(*call), kGeneralThreads, 0, stream, o->source, o->target, call->source,
                      call->target, *divisors);
  return launch_error();
}
