// Transposed convolution for any arguments, strides and type, with 64-bit offsets.
// A thread gathers one output position of up to kChannels channels of one group.
#include "primitives/launch.cuh"

namespace {

constexpr int kThreads = 256, kChannels = 4;

struct Axis {
  int64_t size, stride, padding, dilation;

  // The input index that reaches output `out` through `tap`, or -1.
  __device__ int64_t source(int64_t out, int64_t tap, int64_t extent) const {
    const int64_t at = out + padding - tap * dilation;
    return at >= 0 && at % stride == 0 && at / stride < extent ? at / stride : -1;
  }
};

struct Filter {
  Axis d, h, w;
  int64_t groups;
};

__global__ void __launch_bounds__(kThreads) transpose_general(const T* x, const T* weight, const T* bias, T* y,
                                                              Tensor in, Tensor out, Filter f, int64_t items) {
  const int64_t group_in = in.size.c / f.groups, group_out = out.size.c / f.groups;
  const int64_t taps = f.d.size * f.h.size * f.w.size;
  for (int64_t item = int64_t(blockIdx.x) * kThreads + threadIdx.x; item < items;
       item += int64_t(gridDim.x) * kThreads) {
    int64_t rest = item;
    const auto peel = [&](int64_t size) {
      const int64_t index = rest % size;
      rest /= size;
      return index;
    };
    const int64_t ow = peel(out.size.w), oh = peel(out.size.h), od = peel(out.size.d);
    const int64_t first = peel(ceil_div(group_out, kChannels)) * kChannels, group = peel(f.groups), n = rest;

    Sum<T> sums[kChannels] = {};
    for (int64_t kd = 0; kd < f.d.size; ++kd) {
      const int64_t d = f.d.source(od, kd, in.size.d);
      for (int64_t kh = 0; d >= 0 && kh < f.h.size; ++kh) {
        const int64_t h = f.h.source(oh, kh, in.size.h);
        for (int64_t kw = 0; h >= 0 && kw < f.w.size; ++kw) {
          const int64_t w = f.w.source(ow, kw, in.size.w);
          if (w < 0) continue;
          const T* from = x + n * in.stride.n + d * in.stride.d + h * in.stride.h + w * in.stride.w;
          const T* tap = weight + first * taps + (kd * f.h.size + kh) * f.w.size + kw;
          for (int64_t c = group * group_in; c < (group + 1) * group_in; ++c) {
            const Sum<T> value = widen(from[c * in.stride.c]);
#pragma unroll
            for (int i = 0; i < kChannels; ++i)
              if (first + i < group_out) sums[i] += value * widen(tap[(c * group_out + i) * taps]);
          }
        }
      }
    }

    T* to = y + n * out.stride.n + od * out.stride.d + oh * out.stride.h + ow * out.stride.w;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int64_t c = group * group_out + first + i;
      if (first + i < group_out) to[c * out.stride.c] = narrow<T>(sums[i] + (bias ? widen(bias[c]) : 0));
    }
  }
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const Filter* filter, const T* x, const T* weight, const T* bias, T* y, void*,
                   cudaStream_t stream) {
  const Extent out = call->out.size;
  const int64_t items = out.n * filter->groups * ceil_div(out.c / filter->groups, kChannels) * out.d * out.h * out.w;
  const int blocks = std::min(ceil_div(items, kThreads), 256 * call->multiprocessors);
  transpose_general<<<blocks, kThreads, 0, stream>>>(x, weight, bias, y, call->in, call->out, *filter, items);
  return launch_error();
}
