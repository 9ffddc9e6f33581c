// Depthwise convolution, or with kFlipped its input gradient: the kernel of box.cuh, with nothing fused into it.
#include "depthwise/box.cuh"

namespace {

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) depthwise_boxes(const Params p, const T* bias) {
  extern __shared__ uint4 tiles[];
  int part = blockIdx.x;
  const int channel = p.channels.peel(part);
  each_box(p, tiles, channel, part, bias ? widen(bias[channel]) : 0.f, [](Corner) {}, [] {});
}

}  // namespace

KG_LAUNCHER launch(const Call* call, const Cover* cover, const T* source, const T* weight, const T* bias, T* target,
                   void*, cudaStream_t stream) {
  const Params params(source, call->in, weight, target, call->out, *cover);
  start<depthwise_boxes>(params.blocks(), kThreads, 16 * kSharedVectors, stream, params, bias);
  return launch_error();
}
