// A launch that can run again, on the same memory.
#pragma once

#include "launch/launch.h"
#include "runtime/streams/capture.h"

namespace npu_sim::graph {

// The memory of one storage, as a graph knows it. A graph keeps none of the program's alive.
class Place {
 public:
  Place(const c10::Storage& storage, runtime::capture::Id capture);

  // Whether the capture allocated it and the program has dropped it. Each replay then has its own.
  [[nodiscard]] bool is_scratch() const { return is_graphs_ && original_.expired(); }
  [[nodiscard]] bool is_graphs() const { return is_graphs_; }

  // Throws if the program has freed it. `user` names the op for that error.
  c10::Storage memory(const std::string& user);

  // Has unused scratch become `storage`, if that is large enough. Returns whether it has.
  bool adopt(const c10::Storage& storage);
  void grow_to(size_t bytes) { bytes_ = is_graphs_ ? std::max(bytes_, bytes) : bytes_; }
  void drop_scratch() { scratch_ = {}; }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> original_;
  const void* address_;
  size_t bytes_;
  c10::DeviceIndex card_;
  bool is_graphs_ = false;
  c10::Storage kept_;
  c10::Storage scratch_;
};

// Gives tensors that share a storage one place.
class Places {
 public:
  // With kNone, every place keeps its memory alive.
  explicit Places(runtime::capture::Id capture) : capture_(capture) {}
  std::shared_ptr<Place> of(const c10::Storage& storage);

 private:
  runtime::capture::Id capture_;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Place>> known_;
};

class SavedLaunch {
 public:
  // `composed` is for a composite, whose steps have made its results and which only checks them.
  SavedLaunch(const launch::Launch& launch, op::Kernel kernel, bool composed, Places& places);

  void run() const;

  // For NPUGraph.update. The argument must hold no device tensor.
  void replace(size_t position, c10::IValue value);

  [[nodiscard]] const op::Spec& op() const { return *op_; }
  [[nodiscard]] std::vector<std::shared_ptr<Place>> places() const;

 private:
  struct View {
    [[nodiscard]] at::Tensor tensor(const std::string& user) const;

    std::shared_ptr<Place> place;
    caffe2::TypeMeta dtype;
    at::DimVector sizes;
    at::DimVector strides;
    int64_t offset;
    bool is_conj;
    bool is_neg;
  };

  // In `rest`, a meta tensor stands for each of the views.
  struct Value {
    [[nodiscard]] c10::IValue restored(const std::string& user) const;

    c10::IValue rest;
    std::vector<View> views;
  };

  Value save(const c10::IValue& value, Places& places) const;
  void deliver(const c10::IValue& computed, const Value& saved) const;

  const op::Spec* op_;
  op::Kernel kernel_;
  bool is_step_;
  bool composed_;
  std::vector<Value> arguments_;
  std::vector<Value> results_;
};

}  // namespace npu_sim::graph
