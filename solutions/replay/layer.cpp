#include "layer.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>

namespace kernelgauge {

using torch::autograd::AutogradContext;

Handle Handle::of(Layer layer) {
  const auto kept = std::make_shared<std::pair<Layer, int64_t>>(std::move(layer), 0);
  kept->second = reinterpret_cast<int64_t>(&kept->first);
  return {at::from_blob(&kept->second, {1}, [kept](void*) {}, at::dtype(at::kLong))};
}

struct RoutedConvolution : torch::autograd::Function<RoutedConvolution> {
  // The cast weights are an output, so that a second derivative finds its way from them to the parameter.
  static Tensors forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, const Handle& layer) {
    Tensors outputs = layer->forward->run({x, weight, bias.value_or(at::Tensor())}).value();
    const bool cast = outputs.size() > 1;
    if (cast && !weight.requires_grad()) context->mark_non_differentiable({outputs[1]});
    context->save_for_backward({x, cast ? outputs[1] : weight});
    context->saved_data["layer"] = layer.owner;
    context->saved_data["inputs"] = bias ? 3 : 2;
    context->set_materialize_grads(false);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& cotangents) {
    Tensors gradients;
    if (const at::Tensor& dy = cotangents[0]; dy.defined()) {
      const Handle layer{context->saved_data["layer"].toTensor()};
      int64_t wanted = 0;
      for (int i = context->saved_data["inputs"].toInt(); i--;) wanted |= context->needs_input_grad(i) << i;
      Tensors operands = context->get_saved_variables();
      operands.insert(operands.begin(), dy);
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

at::Tensor call(const Handle& layer, const at::Tensor& x, const at::Tensor& weight,
                const std::optional<at::Tensor>& bias) {
  if (at::GradMode::is_enabled()) return RoutedConvolution::apply(x, weight, bias, layer)[0];
  return layer->forward->run({x, weight, bias.value_or(at::Tensor())}).value()[0];
}

}  // namespace kernelgauge
