// A layer whose passes are tapes, as one node of the autograd graph.
#pragma once

#include "tape.h"

namespace kernelgauge {

struct Layer {
  // From the input, the weights and the bias to the output, and then the weights as cast, if they were.
  std::shared_ptr<Tapes> forward;
  // From dy, the input and those weights to the three gradients. The number has a bit for each one that is wanted.
  std::shared_ptr<Tapes> backward;
  // The same by operators, for second derivatives and for calls that may not go by a tape.
  std::function<Tensors(const Tensors&, int64_t)> derive;
};

// Shares a layer between Python and the graphs that it is part of. Compiled autograd lets a node keep nothing but
// tensors and plain values, so a tensor owns the layer, and its one element is the layer's address.
struct Handle {
  at::Tensor owner;

  static Handle of(Layer layer);
  const Layer* operator->() const { return reinterpret_cast<const Layer*>(*owner.const_data_ptr<int64_t>()); }
};

at::Tensor call(const Handle& layer, const at::Tensor& x, const at::Tensor& weight,
                const std::optional<at::Tensor>& bias);

}  // namespace kernelgauge
