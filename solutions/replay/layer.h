// A layer whose passes are tapes, as one node of the autograd graph.
#pragma once

#include "tape.h"

namespace kernelgauge {

struct Layer {
  // What a profile calls the two passes.
  std::string forward_name, backward_name;
  // From the input, the weights and the bias to the output. A second result is kept for the backward pass in place of
  // the weights, such as their cast or a max pool's choices, and any further ones are outputs too.
  std::shared_ptr<Tapes> forward;
  // From dy, the input and what was kept to the three gradients. The number has a bit for each that is wanted.
  std::shared_ptr<Tapes> backward;
  // The same by operators, for second derivatives and for calls that may not go by a tape.
  std::function<Tensors(const Tensors&, int64_t)> derive;
  bool keeps_input;
};

// Shares a layer between Python and the graphs that it is part of. Compiled autograd lets a node keep nothing but
// tensors and plain values, so a tensor owns the layer, and its one element is the layer's address.
struct Handle {
  at::Tensor owner;

  static Handle of(Layer layer);
  const Layer* operator->() const { return reinterpret_cast<const Layer*>(*owner.const_data_ptr<int64_t>()); }
};

using Parameter = std::optional<at::Tensor>;

// Returns all results of the forward tape.
Tensors call(const Handle& layer, const at::Tensor& x, const Parameter& weight, const Parameter& bias);

}  // namespace kernelgauge
