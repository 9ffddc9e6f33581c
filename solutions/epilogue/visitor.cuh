// The one way in and out for the sums of a forward kernel. They start from `Visitor::start`, and each finished sum
// passes through `Visitor::finish` before it is rounded and stored.
//
// A source that defines KG_EPILOGUE(sum, site) gets that expression stored in place of each sum. Without it, the
// compiler drops all the arithmetic that finds the site.
#pragma once

#include "primitives/launch.cuh"

namespace {

// Where a value lies in the layer's output. The position counts through the depth, the rows and the columns.
struct Site {
  int64_t n, c, position;
};

// A thread's sample and first channel, for a kernel that needs them only to name its sites.
struct Owner {
#ifdef KG_EPILOGUE
  int n, channel;
  __device__ Owner(int n, int channel) : n(n), channel(channel) {}
#else
  static constexpr int n = 0, channel = 0;
  __device__ Owner(int, int) {}
#endif
};

// Undoes the planner's View. `at` and `size` are along the axes that the kernel sees.
template <class Size>
__device__ __forceinline__ Site site_of(const Extent& at, const Size& size) {
  const int64_t n = View::kBatchAsDepth ? at.d : at.n;
  const int64_t row = View::kBatchAsDepth ? at.h : View::kRowsAsDepth ? at.h * size.d + at.d : at.d * size.h + at.h;
  return {n / View::kFoldedChannels, at.c + n % View::kFoldedChannels, row * size.w + at.w};
}

struct Visitor {
  const T* bias;

  template <class Channel>
  __device__ __forceinline__ Sum<T> start(Channel channel) const {
    return bias ? widen(bias[channel]) : Sum<T>(0);
  }

  // The same for a channel within a group of kChannels. One that is not `real` lies in a tile's overhang.
  template <int kChannels, class Channel>
  __device__ __forceinline__ Sum<T> start(int group, Channel channel, bool real = true) const {
    return bias && real ? widen(bias[group * kChannels + channel]) : Sum<T>(0);
  }

  // A value that is not `real`, or whose position lies in a tile's overhang, is passed over.
  template <class Size>
  static __device__ __forceinline__ Sum<T> finish(Sum<T> sum, const Extent& at, const Size& size, bool real = true) {
#ifdef KG_EPILOGUE
    if (real && at.d < size.d && at.h < size.h && at.w < size.w) return KG_EPILOGUE(sum, site_of(at, size));
#endif
    return sum;
  }

  // Finishes a vector that starts at `at`, and lies along the channels or else along w.
  template <bool kAlongChannels, int kCount, class Size>
  static __device__ __forceinline__ void finish_vector(Sum<T> (&sums)[kCount], const Extent& at, const Size& size) {
#ifdef KG_EPILOGUE
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[i] = finish(sums[i], {at.n, at.c + i * kAlongChannels, at.d, at.h, at.w + i * !kAlongChannels}, size);
#endif
  }
};

}  // namespace
