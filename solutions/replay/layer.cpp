#include "layer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace kernelgauge {

using namespace torch::autograd;
namespace compiled = torch::dynamo::autograd;

Handle Handle::of(Layer layer) {
  const auto kept = std::make_shared<std::pair<Layer, int64_t>>(std::move(layer), 0);
  kept->second = reinterpret_cast<int64_t>(&kept->first);
  return {at::from_blob(&kept->second, {1}, [kept](void*) {}, at::dtype(at::kLong))};
}

namespace {

constexpr int kInputs = 3;

Tensors gradients_of(const Handle& layer, const Tensors& cotangents, at::Tensor x, at::Tensor kept, int64_t wanted) {
  Tensors gradients;
  if (cotangents[0].defined()) {
    const std::array operands{cotangents[0], std::move(x), std::move(kept)};
    auto played = at::GradMode::is_enabled() ? std::nullopt : layer->backward->run(operands, wanted);
    gradients = played ? std::move(*played) : layer->derive({operands.begin(), operands.end()}, wanted);
  }
  gradients.resize(kInputs);
  // The engine gives each gradient its input's type.
  if (cotangents.size() > 1 && cotangents[1].defined())
    gradients[1] = gradients[1].defined() ? gradients[1].add(cotangents[1]) : cotangents[1];
  return gradients;
}

// torch::autograd::Function would cost the host several microseconds more, and so lose to PyTorch's small layers.
struct Backward : Node {
  Handle layer;
  SavedVariable x, kept;

  std::string name() const override { return layer->backward_name; }

  int64_t wanted() const {
    int64_t bits = 0;
    for (int i = 0; i < kInputs; ++i) bits |= task_should_compute_output(i) << i;
    return bits;
  }

  Tensors apply(Tensors&& cotangents) override {
    const std::lock_guard lock(mutex_);
    return gradients_of(layer, cotangents, x.unpack(), kept.unpack(getptr()), wanted());
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    x.reset_data();
    kept.reset_data();
  }

  // Compiled autograd makes these the inputs of its graph.
  void compiled_args(CompiledNodeArgs& arguments) const override {
    arguments.collect(layer.owner);
    arguments.collect(x, /*is_output=*/false);
    arguments.collect(kept, /*is_output=*/num_inputs() > 1);
  }

  // It cannot see into a tape, so its graph gets one opaque call.
  Tensors apply_with_saved(const Tensors& cotangents, SwapSavedVariables& swaps) override {
    const auto opaque = [](const Tensors& cotangents, const std::vector<c10::IValue>& values) {
      compiled::PackedArgs packed(values);
      const auto saved = packed.unpack<Tensors>();
      return gradients_of({saved[0]}, cotangents, saved[1], saved[2], packed.unpack<int64_t>());
    };
    const auto& python = compiled::getPyCompilerInterface();
    compiled::PackedArgs packed;
    at::Tensor owner = layer.owner;
    swaps.before(owner), swaps.before(x), swaps.before(kept);
    packed.pack(Tensors{owner, x.unpack(), kept.unpack(getptr())});
    packed.pack(wanted());
    swaps.after(owner), swaps.after(x), swaps.after(kept);
    const auto& values = packed.vec();
    const auto bound = python->bind_function(swaps.get_py_compiler(), "kernelgauge_backward", opaque,
                                             {values[0].type(), values[1].type()}, /*is_custom_function=*/true,
                                             /*is_traceable=*/false);
    const auto outputs = compiled::get_input_metadata(next_edges());
    return python->call_function(swaps.get_py_compiler(), "apply_functional", bound, cotangents, values,
                                 compiled::IValuePacker<std::decay_t<decltype(outputs)>>::pack(outputs));
  }
};

// torch 2.11 holds nodes by another kind of pointer than 2.13 does.
template <class T>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>();
  } else {
    return std::shared_ptr<T>(new T, [](T* node) { deleteNode(node); });
  }
}

}  // namespace

Tensors call(const Handle& layer, const at::Tensor& x, const Parameter& weight, const Parameter& bias) {
  RECORD_FUNCTION(layer->forward_name.c_str(), std::vector<c10::IValue>({x, weight, bias}));
  const std::array operands{x, weight.value_or(at::Tensor()), bias.value_or(at::Tensor())};
  Tensors outputs = [&] {
    const at::NoGradGuard untracked;
    return layer->forward->run(operands).value();
  }();
  if (!compute_requires_grad(x, weight, bias)) return outputs;
  const auto node = make_node<Backward>();
  node->layer = layer;
  node->set_next_edges(collect_next_edges(x, weight, bias));
  set_history(outputs[0], node);
  // The cast weights are an output, so that a second derivative finds its way from them to the parameter.
  const bool keeps = outputs.size() > 1, is_output = keeps && compute_requires_grad(weight);
  if (is_output) set_history(outputs[1], node);
  if (layer->keeps_input) node->x = SavedVariable(x, /*is_output=*/false);
  node->kept = SavedVariable(keeps ? outputs[1] : operands[1], is_output);
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  fire_node_creation_hooks(node);
#endif
  return outputs;
}

}  // namespace kernelgauge
