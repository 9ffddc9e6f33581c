// PyTorch's CPU tensors in guarded regions. harness/build/guarded_memory.py installs it.
#include <c10/core/CPUAllocator.h>

#include <mutex>

#include "kg_regions.h"

namespace {

std::mutex mutex;
char damage[kg_emu::kTextBytes];

void release(void* data) {
  if (!data) return;
  const std::lock_guard lock(mutex);
  kg_emu::Region* region = kg_emu::region_at(data);
  region->describe_damage(damage);
  delete region;
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes) {
      const std::lock_guard lock(mutex);
      auto* region = new kg_emu::Region("a tensor", bytes);
      if (!(data = region->data)) delete region;
    }
    TORCH_CHECK_WITH(OutOfMemoryError, data || !bytes, "there is no memory for a tensor of ", bytes, " bytes");
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" void kg_install_allocator() { c10::SetCPUAllocator(new Allocator, 1); }

extern "C" const char* kg_damage() {
  const std::lock_guard lock(mutex);
  kg_emu::describe_damage(damage);
  return damage;
}
