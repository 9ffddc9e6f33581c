#include "layer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>

namespace kernelgauge {

using torch::autograd::AutogradContext;

Handle Handle::of(Layer layer) {
  const auto kept = std::make_shared<std::pair<Layer, int64_t>>(std::move(layer), 0);
  kept->second = reinterpret_cast<int64_t>(&kept->first);
  return {at::from_blob(&kept->second, {1}, [kept](void*) {}, at::dtype(at::kLong))};
}

static Tensors play(const Handle& layer, const at::Tensor& x, const Parameter& weight, const Parameter& bias) {
  return layer->forward->run({x, weight.value_or(at::Tensor()), bias.value_or(at::Tensor())}).value();
}

struct Replayed : torch::autograd::Function<Replayed> {
  // The cast weights are an output, so that a second derivative finds its way from them to the parameter.
  static Tensors forward(AutogradContext* context, const at::Tensor& x, const Parameter& weight, const Parameter& bias,
                         const Handle& layer) {
    Tensors outputs = play(layer, x, weight, bias);
    const bool keeps = outputs.size() > 1;
    context->save_for_backward(
        {layer->keeps_input ? x : at::Tensor(), keeps ? outputs[1] : weight.value_or(at::Tensor())});
    if (keeps && !(weight && weight->requires_grad())) {
      if (outputs.size() > 2) context->mark_non_differentiable({outputs.begin() + 1, outputs.end()});
      if (outputs.size() == 2) outputs.pop_back();  // Each output costs the host a microsecond or two.
    }
    context->saved_data["layer"] = layer.owner;
    context->saved_data["inputs"] = 1 + weight.has_value() + bias.has_value();
    context->set_materialize_grads(false);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& cotangents) {
    Tensors gradients;
    if (const at::Tensor& dy = cotangents[0]; dy.defined()) {
      const Handle layer{context->saved_data["layer"].toTensor()};
      RECORD_FUNCTION(layer->backward_name.c_str(), std::vector<c10::IValue>({dy}));
      int64_t wanted = 0;
      for (int i = context->saved_data["inputs"].toInt(); i--;) wanted |= context->needs_input_grad(i) << i;
      Tensors saved = context->get_saved_variables();
      const Tensors operands{dy, std::move(saved[0]), std::move(saved[1])};
      auto played = at::GradMode::is_enabled() ? std::nullopt : layer->backward->run(operands, wanted);
      gradients = played ? std::move(*played) : layer->derive(operands, wanted);
    }
    gradients.resize(4);
    // The engine gives each gradient its input's type.
    if (cotangents.size() > 1 && cotangents[1].defined())
      gradients[1] = gradients[1].defined() ? gradients[1].add(cotangents[1]) : cotangents[1];
    return gradients;
  }
};

Tensors call(const Handle& layer, const at::Tensor& x, const Parameter& weight, const Parameter& bias) {
  RECORD_FUNCTION(layer->forward_name.c_str(), std::vector<c10::IValue>({x, weight, bias}));
  return at::GradMode::is_enabled() ? Replayed::apply(x, weight, bias, layer) : play(layer, x, weight, bias);
}

}  // namespace kernelgauge
