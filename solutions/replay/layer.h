// A layer whose passes are tapes, as one node of the autograd graph.
#pragma once

#include "tape.h"

namespace kernelgauge {

struct Layer : torch::CustomClassHolder {
  // From the input, the weights and the bias to the output, and then the weights as cast, if they were.
  std::shared_ptr<Tapes> forward;
  // From dy, the input and those weights to the three gradients. The number has a bit for each one that is wanted.
  std::shared_ptr<Tapes> backward;
  // The same by operators, for second derivatives and for calls that may not go by a tape.
  std::function<Tensors(const Tensors&, int64_t)> derive;
};

at::Tensor call(const c10::intrusive_ptr<Layer>& layer, const at::Tensor& x, const at::Tensor& weight,
                const std::optional<at::Tensor>& bias);

}  // namespace kernelgauge
