// The gradients of a depthwise convolution's weights and bias, as `sums` numbered by filter, then tap, then the bias.
#pragma once

#include "primitives/window.cuh"

namespace {

struct WeightSums {
  const T *x, *dy;
  T *weight_gradient, *bias_gradient;
  Tensor in, out;
  Windows k;

  __host__ __device__ int64_t taps() const { return k.d.size * k.h.size * k.w.size; }
  __host__ __device__ int64_t count() const { return out.size.c * (taps() + 1); }

  // Null for a gradient that is not asked for.
  __device__ T* place(int64_t sum) const {
    const int64_t filter = sum / (taps() + 1), tap = sum % (taps() + 1);
    if (tap == taps()) return bias_gradient ? bias_gradient + filter : nullptr;
    return weight_gradient ? weight_gradient + filter * taps() + tap : nullptr;
  }

  // The whole block computes one sum by its definition, in a fixed order.
  __device__ void compute(int64_t sum) const {
    __shared__ Sum<T> shares[kGeneralThreads];
    const int64_t filter = sum / (taps() + 1), tap = sum % (taps() + 1), channel = filter / (out.size.c / in.size.c);
    const int64_t kw = tap % k.w.size, kh = tap / k.w.size % k.h.size, kd = tap / (k.w.size * k.h.size);
    const int64_t area = out.size.h * out.size.w, volume = out.size.d * area;
    Sum<T> total = 0, lost = 0;
    for (int64_t i = threadIdx.x; i < out.size.n * volume; i += kGeneralThreads) {
      const Extent at{i / volume, filter, i % volume / area, i % area / out.size.w, i % out.size.w};
      const Extent from{at.n, channel, k.d.input(at.d, kd), k.h.input(at.h, kh), k.w.input(at.w, kw)};
      Sum<T> term = widen(dy[offset_of(at, out.stride)]);
      if (tap < taps()) {
        if (!inside(from.d, in.size.d) || !inside(from.h, in.size.h) || !inside(from.w, in.size.w)) continue;
        term *= widen(x[offset_of(from, in.stride)]);
      }
      // Compensated, because a thread may add millions of terms.
      const Sum<T> next = total + (term - lost);
      lost = isfinite(next) ? (next - total) - (term - lost) : 0;
      total = next;
    }
    shares[threadIdx.x] = total;
    for (int half = kGeneralThreads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) shares[threadIdx.x] += shares[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *place(sum) = narrow<T>(shares[0]);
    __syncthreads();
  }
};

}  // namespace
