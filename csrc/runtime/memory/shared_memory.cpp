#include "runtime/memory/shared_memory.h"

#include <cstring>

#include "runtime/memory/storage_format.h"

namespace npu_sim::runtime {
namespace {

c10::DataPtr pointer_into(const c10::Storage& host, c10::Device device) {
  return {host.mutable_data(), new c10::Storage(host),
          [](void* held) { delete static_cast<c10::Storage*>(held); }, device};
}

}  // namespace

void move_into_host_memory(const c10::Storage& device, const c10::Storage& host) {
  TORCH_CHECK(!has_internal_format(*device.unsafeGetStorageImpl()),
              "Try to share a storage without base format");
  TORCH_CHECK(host.nbytes() == device.nbytes(), "The two storages must have one size");
  std::memcpy(host.mutable_data(), device.data(), device.nbytes());
  c10::DataPtr& memory = device.mutable_data_ptr();
  if (Block* block = Block::of(memory)) {
    const c10::Device card = memory.device();
    block->hold(pointer_into(host, c10::kCPU));
    memory = {host.mutable_data(), memory.release_context(), Block::destroy, card};
  } else {
    borrow_host_memory(device, host);
  }
}

void borrow_host_memory(const c10::Storage& device, const c10::Storage& host) {
  device.set_data_ptr_noswap(pointer_into(host, device.device()));
  device.set_nbytes(host.nbytes());
}

}  // namespace npu_sim::runtime
