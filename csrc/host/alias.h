// CPU tensors over device memory, and the way back.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <unordered_map>
#include <vector>

namespace npu_sim::host {

// FSDP and others free a tensor's memory by resizing its storage, and a kernel would crash on it.
void check_has_memory(const at::Tensor& tensor);

// A CPU tensor that shares the memory of `tensor` and keeps it alive. Others pass through.
at::Tensor alias(const at::Tensor& tensor, bool written);

// The aliases of one op call: one per device tensor, on one CPU storage per device storage, so the
// CPU kernel sees the same sharing and overlap. An instance is reused from call to call, because
// building two tensors costs as much as a tiny op.
class Aliases {
 public:
  // For a call that writes to no argument: past the first few tensors, sharing is not looked for.
  void set_read_only() { read_only_ = true; }

  // `tensor` must outlive release().
  at::Tensor borrow(const at::Tensor& tensor, bool written);

  // Carries any resize of a written alias back to its device tensor.
  void write_back();

  // The device tensor for one of the kernel's results. A fresh result moves without a copy.
  at::Tensor adopt(at::Tensor result, c10::DeviceIndex card);

  void release();

 private:
  struct Slot {
    c10::TensorImpl* source = nullptr;
    bool written = false;
    at::Tensor tensor;
    c10::Storage storage;  // Used by `tensor`, unless an earlier slot has the same device storage.
  };

  Slot& take_slot();
  [[nodiscard]] Slot* find(const void* impl);

  std::vector<Slot> slots_;
  size_t used_ = 0;
  bool read_only_ = false;
  std::unordered_map<const void*, size_t> index_;  // Of the slots past those that find() scans.
};

// Lends the thread's spare Aliases for one call. It must outlive every tensor borrowed through it.
class AliasLease {
 public:
  AliasLease();
  ~AliasLease();
  AliasLease(const AliasLease&) = delete;
  AliasLease& operator=(const AliasLease&) = delete;

  Aliases* operator->() const { return aliases_.get(); }

 private:
  std::unique_ptr<Aliases> aliases_;
};

}  // namespace npu_sim::host
