// A step that calls one of PyTorch's operators through the dispatcher, with no Python between.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "tape.h"

namespace kernelgauge {

// Returns an argument or a result with each of its tensors changed. A number in a tensor's place stays as it is.
template <class Change>
c10::IValue with_each_tensor(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? change(tensor) : tensor;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& each : value.toListRef()) list.push_back(with_each_tensor(each, change));
  return list;
}

// Later steps count on the results' recorded strides, which a change of PyTorch's settings could alter.
class Dispatch {
 public:
  Dispatch(c10::OperatorName name, const c10::Stack& arguments, std::vector<Numbers> strides)
      : name_(std::move(name)), strides_(std::move(strides)) {
    const at::Tensor gap = at::detail::empty_cpu({0}, at::kFloat);
    for (const c10::IValue& each : arguments) arguments_.push_back(with_each_tensor(each, [&](auto&) { return gap; }));
  }

  Tensors operator()(const Tensors& operands) const {
    c10::Stack stack;
    stack.reserve(arguments_.size());
    size_t next = 0;
    for (const c10::IValue& each : arguments_)
      stack.push_back(with_each_tensor(each, [&](auto&) { return operands.at(next++); }));
    // A handle would outlive an operator that its library defines anew.
    c10::Dispatcher::singleton().findSchemaOrThrow(name_.name.c_str(), name_.overload_name.c_str()).callBoxed(stack);
    Tensors results;
    for (const c10::IValue& each : stack)
      with_each_tensor(each, [&](const at::Tensor& result) { return results.emplace_back(result); });
    TORCH_CHECK(results.size() == strides_.size(), name_, " has not returned as many tensors as it did before");
    for (size_t i = 0; i < results.size(); ++i)
      if (at::Tensor& result = results[i]; result.strides() != at::IntArrayRef(strides_[i]))
        result = result.new_empty_strided(result.sizes(), strides_[i]).copy_(result);
    return results;
  }

 private:
  c10::OperatorName name_;
  c10::Stack arguments_;
  std::vector<Numbers> strides_;
};

}  // namespace kernelgauge
