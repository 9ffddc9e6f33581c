// A recorded pass, and a cache of them by the shapes of their operands. None of it needs Python's lock.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <variant>

namespace kernelgauge {

using Tensors = std::vector<at::Tensor>;  // An undefined one stands for None.
using Numbers = std::vector<int64_t>;

// Whether no mode, transform or trace would expect to see the operators that a tape leaves out.
inline bool is_unwatched() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return c10::default_included_set.isSupersetOf(keys.included_) && !keys.excluded_.has(c10::DispatchKey::Python);
}

inline bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA, Key::AutocastCPU,
                                        Key::AutocastCUDA, Key::ADInplaceOrView});
  return kPlain.isSupersetOf(tensor.key_set()) && !tensor._fw_grad(0).defined();
}

// All that the choice of kernels depends on. Empty if the tensors may not go by a tape.
inline Numbers signature(c10::ArrayRef<at::Tensor> tensors) {
  if (!is_unwatched()) return {};
  Numbers key;
  key.reserve(64);
  key.push_back(int64_t(at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)));
  for (const at::Tensor& t : tensors) {
    if (!t.defined()) {
      key.push_back(-1);
      continue;
    }
    if (!is_plain(t)) return {};
    key.insert(key.end(), {t.dim(), int64_t(t.scalar_type()), t.get_device(), int64_t(t.const_data_ptr()) & 15});
    key.insert(key.end(), t.sizes().begin(), t.sizes().end());
    key.insert(key.end(), t.strides().begin(), t.strides().end());
  }
  return key;
}

inline std::string_view bytes_of(const Numbers& key) { return {(const char*)key.data(), key.size() * sizeof(int64_t)}; }

struct Allocation {
  Numbers size, stride;
  at::ScalarType dtype;
};

// Its offset counts from the first element of the tensor that it reads. Autograd does not know it for a view.
struct View {
  Numbers size, stride;
  int64_t offset;
};

// A launcher of primitives/launch.cuh, and its three structs. The addresses of a step's tensors go into the third.
struct Launch {
  const char* (*launcher)(const void*, const void*, const void*, const void*);
  Numbers call, settings, words, places;
  std::string file;
};

using Operator = std::function<Tensors(const Tensors&)>;

// Tensors live in numbered slots, the first of which are the operands. Slot -1 is None.
struct Step {
  std::variant<Allocation, View, Launch, Operator> action;
  std::vector<int> reads, writes, frees;
};

struct Tape {
  using Held = c10::SmallVector<at::Tensor, 16>;
  at::Device device;
  int slots;
  std::vector<Step> steps;
  std::vector<int> outputs;

  // It lets go of each operand after its last use.
  Tensors run(Held held) const {
    const c10::DeviceGuard guard(device);
    const void* const stream =
        device.is_cuda() ? c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle() : nullptr;
    held.resize(slots);
    const auto gather = [&](const std::vector<int>& wanted) {
      Tensors found;
      found.reserve(wanted.size());
      for (const int slot : wanted) found.push_back(slot < 0 ? at::Tensor() : held[slot]);
      return found;
    };
    for (const Step& step : steps) {
      if (const auto* made = std::get_if<Allocation>(&step.action)) {
        held[step.writes[0]] = at::empty_strided(made->size, made->stride, at::device(device).dtype(made->dtype));
      } else if (const auto* view = std::get_if<View>(&step.action)) {
        const at::AutoDispatchBelowADInplaceOrView untracked;
        const at::Tensor& base = held[step.reads[0]];
        held[step.writes[0]] = base.as_strided(view->size, view->stride, base.storage_offset() + view->offset);
      } else if (const auto* launch = std::get_if<Launch>(&step.action)) {
        c10::SmallVector<int64_t, 32> operands(launch->words.begin(), launch->words.end());
        for (size_t i = 0; i < step.reads.size(); ++i)
          if (step.reads[i] >= 0) operands[launch->places[i]] = int64_t(held[step.reads[i]].const_data_ptr());
        const char* const error =
            launch->launcher(launch->call.data(), launch->settings.data(), operands.data(), stream);
        TORCH_CHECK(!error, launch->file, " failed to launch: ", error);
      } else {
        Tensors results = std::get<Operator>(step.action)(gather(step.reads));
        for (size_t i = 0; i < results.size(); ++i) held[step.writes[i]] = std::move(results[i]);
      }
      for (const int slot : step.frees) held[slot].reset();
    }
    return gather(outputs);
  }
};

// The tapes of one function of tensors and a number. Each is recorded when it is first needed.
class Tapes {
 public:
  using Recorder = std::function<std::shared_ptr<const Tape>(const Tensors&, int64_t)>;
  explicit Tapes(Recorder record) : record_(std::move(record)) {}

  // Gives nothing if the tensors may not go by a tape. Gradients must be off.
  std::optional<Tensors> run(c10::ArrayRef<at::Tensor> operands, int64_t variant = 0) {
    Numbers numbers = signature(operands);
    if (numbers.empty()) return std::nullopt;
    numbers.push_back(variant);
    std::unique_lock lock(mutex_);
    const auto found = tapes_.find(numbers);
    std::shared_ptr<const Tape> tape = found == tapes_.end() ? nullptr : found->second;
    // To record a tape or to destroy one takes Python's lock, whose holder may be waiting for ours.
    lock.unlock();
    if (!tape) {
      tape = record_(operands.vec(), variant);
      decltype(tapes_) dropped;
      const std::lock_guard again(mutex_);
      if (tapes_.size() >= kMost) tapes_.swap(dropped);
      tapes_.emplace(std::move(numbers), tape);
    }
    return tape->run({operands.begin(), operands.end()});
  }

 private:
  struct Hash {
    size_t operator()(const Numbers& key) const { return std::hash<std::string_view>()(bytes_of(key)); }
  };

  static constexpr size_t kMost = 256;
  const Recorder record_;
  std::mutex mutex_;
  std::unordered_map<Numbers, std::shared_ptr<const Tape>, Hash> tapes_;
};

}  // namespace kernelgauge
