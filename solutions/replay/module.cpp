// What Python sees of tapes and layers. It is a unit of its own, so that it builds beside layer.cpp.
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "dispatch.h"
#include "driver.h"
#include "layer.h"

// ATen/autocast_mode.h would double the time that this takes to build.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(at::DeviceType device_type);
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}  // namespace at::autocast

namespace kernelgauge {
namespace {

using Slots = std::vector<int>;

constexpr size_t kLongestKey = 256;  // A list may hold itself.

Tensors tensors_of(const py::handle& sequence) {
  Tensors tensors;
  for (const py::handle& each : sequence) tensors.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
  return tensors;
}

// A Python function that any thread may call, and let go of.
template <class Convert>
auto callback(py::object function, Convert convert) {
  const std::shared_ptr<PyObject> held(function.release().ptr(), [](PyObject* object) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire lock;
    Py_DECREF(object);
  });
  return [held, convert](const auto&... arguments) {
    const py::gil_scoped_acquire lock;
    return convert(py::handle(held.get())(arguments...));
  };
}

// Adds a setting to a key, with its type. Returns false unless it is made of plain values, which no code can change.
bool add_setting(PyObject* setting, Numbers& key) {
  key.push_back(reinterpret_cast<int64_t>(Py_TYPE(setting)));
  if (PyLong_CheckExact(setting) || PyBool_Check(setting)) {
    int overflow;
    key.push_back(PyLong_AsLongLongAndOverflow(setting, &overflow));
    return !overflow;
  }
  if (PyUnicode_CheckExact(setting)) {
    key.push_back(PyUnicode_GET_LENGTH(setting));
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(setting); ++i) key.push_back(PyUnicode_READ_CHAR(setting, i));
    return true;
  }
  if (!PyTuple_CheckExact(setting) && !PyList_CheckExact(setting)) return setting == Py_None;
  PyObject** const items = PySequence_Fast_ITEMS(setting);
  key.push_back(Py_SIZE(setting));
  return key.size() < kLongestKey &&
         std::all_of(items, items + Py_SIZE(setting), [&](PyObject* item) { return add_setting(item, key); });
}

// With all else that decides how a layer's call goes. None if the call may not go by a tape.
py::object call_signature(const py::handle& settings, const py::args& operands) {
  Tensors tensors;
  tensors.reserve(operands.size());
  for (const py::handle& each : operands) {
    if (!each.is_none() && !THPVariable_CheckExact(each.ptr())) return py::none();
    tensors.push_back(each.is_none() ? at::Tensor() : THPVariable_Unpack(each.ptr()));
  }
  Numbers key = signature(tensors), setting;
  if (key.empty() || !tensors[0].defined() || !add_setting(settings.ptr(), setting)) return py::none();
  key.insert(key.end(), setting.begin(), setting.end());
  const at::DeviceType device = tensors[0].device().type();
  key.push_back(at::autocast::is_autocast_enabled(device) ? int64_t(at::autocast::get_autocast_dtype(device)) : -1);
  key.push_back(at::GradMode::is_enabled());
  for (const at::Tensor& each : tensors) key.push_back(each.defined() && each.requires_grad());
  return py::bytes(bytes_of(key).data(), bytes_of(key).size());
}

py::object run_tapes(Tapes& tapes, const py::handle& operands, int64_t variant) {
  HANDLE_TH_ERRORS
  const Tensors tensors = tensors_of(operands);
  const auto results = [&] {
    const py::gil_scoped_release unlocked;
    const at::NoGradGuard untracked;
    return tapes.run(tensors, variant);
  }();
  return py::cast(results);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Empties the list. What was recorded had been through autocast already.
py::object run_tape(const Tape& tape, const py::list& operands) {
  HANDLE_TH_ERRORS
  Tape::Held held;
  for (at::Tensor& each : tensors_of(operands)) held.push_back(std::move(each));
  operands.attr("clear")();
  const Tensors results = [&] {
    const py::gil_scoped_release unlocked;
    const at::NoGradGuard untracked;
    const c10::impl::ExcludeDispatchKeyGuard uncast(c10::autocast_dispatch_keyset);
    return tape.run(std::move(held));
  }();
  return py::cast(results);
  END_HANDLE_TH_ERRORS_PYBIND
}

// PyTorch has taken these very arguments, so any number in a tensor's place is one that the operator allows.
Step dispatch(const char* name, const char* overload, const py::tuple& arguments, const py::dict& keywords,
              std::vector<Numbers> strides) {
  const c10::FunctionSchema& schema = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).schema();
  const torch::jit::ToIValueAllowNumbersAsTensors allowed(true);
  const auto stack =
      torch::jit::createStackForSchema(schema, arguments, py::reinterpret_borrow<py::kwargs>(keywords), {});
  return {Operator(Dispatch(schema.operator_name(), stack, std::move(strides)))};
}

// Returns the output, or a pair if there is a further one.
py::object call_layer(const Handle& layer, const at::Tensor& x, const Parameter& weight, const Parameter& bias) {
  HANDLE_TH_ERRORS
  const Tensors results = [&] {
    const py::gil_scoped_release unlocked;
    return call(layer, x, weight, bias);
  }();
  if (results.size() > 2) return py::make_tuple(results[0], results[2]);
  return py::cast(results[0]);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("signature", call_signature);
  py::class_<Step>(module, "Step", py::module_local())
      .def_readwrite("reads", &Step::reads)
      .def_readwrite("writes", &Step::writes)
      .def_readwrite("frees", &Step::frees);
  module.def("allocation", [](Numbers size, Numbers stride, at::ScalarType dtype) {
    return Step{Allocation{std::move(size), std::move(stride), dtype}};
  });
  module.def("view", [](Numbers size, Numbers stride, int64_t offset) {
    return Step{View{std::move(size), std::move(stride), offset}};
  });
  module.def("launch",
             [](uintptr_t launcher, Numbers call, Numbers settings, Numbers words, Numbers places, std::string file) {
               return Step{Launch{reinterpret_cast<decltype(Launch::launcher)>(launcher), std::move(call),
                                  std::move(settings), std::move(words), std::move(places), std::move(file)}};
             });
  module.attr("LAUNCH_LOADED") = reinterpret_cast<uintptr_t>(&launch_loaded);
  module.def("dispatch", dispatch);
  module.def("operator", [](py::object function) { return Step{Operator(callback(std::move(function), tensors_of))}; });
  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape", py::module_local())
      .def(py::init<at::Device, int, std::vector<Step>, Slots>())
      .def_readonly("steps", &Tape::steps)
      .def("__call__", run_tape);
  py::class_<Tapes, std::shared_ptr<Tapes>>(module, "Tapes", py::module_local())
      .def(py::init([](py::object record) {
        return std::make_shared<Tapes>(callback(
            std::move(record), [](const py::object& recorded) { return recorded.cast<std::shared_ptr<Tape>>(); }));
      }))
      .def("__call__", run_tapes);
  py::class_<Handle>(module, "Layer", py::module_local())
      .def(py::init([](const std::string& name, std::shared_ptr<Tapes> forward, std::shared_ptr<Tapes> backward,
                       py::object derive, bool keeps_input) {
        return Handle::of({name, name + "_backward", std::move(forward), std::move(backward),
                           callback(std::move(derive), tensors_of), keeps_input});
      }))
      .def("__call__", call_layer, py::arg(), py::arg() = py::none(), py::arg() = py::none());
}

}  // namespace kernelgauge
