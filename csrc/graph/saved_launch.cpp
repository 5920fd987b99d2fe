#include "graph/saved_launch.h"

#include <ATen/EmptyTensor.h>

#include "host/alias.h"
#include "host/scope.h"
#include "rules/steps.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/block.h"

namespace npu_sim::graph {
namespace {

using at::Tensor;

bool has_place(const Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor._is_zerotensor() && tensor.numel() != 0;
}

const Tensor& placeholder() {
  static const auto* const meta = new Tensor(at::detail::empty_meta({}, at::kByte));
  return *meta;
}

}  // namespace

Place::Place(const c10::Storage& storage, runtime::capture::Id capture)
    : original_(storage.getWeakStorageImpl()),
      address_(storage.data()),
      bytes_(storage.nbytes()),
      card_(storage.device().index()) {
  const runtime::Block* block = runtime::Block::of(storage.data_ptr());
  const runtime::capture::Id maker = block != nullptr ? block->made_in : runtime::capture::kNone;
  is_graphs_ = maker == capture && maker != runtime::capture::kNone;
  // What an earlier graph made stays in its pool, and that graph's replays fill it for this one.
  if (!is_graphs_ && (maker != runtime::capture::kNone || capture == runtime::capture::kNone)) {
    kept_ = storage;
  }
}

c10::Storage Place::memory(const std::string& user) {
  if (is_scratch()) {
    if (!scratch_) {
      scratch_ =
          c10::Storage(c10::Storage::use_byte_size_t(), bytes_, runtime::card_allocator(card_));
    }
    return scratch_;
  }
  c10::Storage live(original_.lock());
  TORCH_CHECK(live && live.nbytes() >= bytes_ && (is_graphs_ || live.data() == address_),
              "This replay would use freed memory: a tensor of ", bytes_, " bytes that ", user,
              " was captured with has since been deleted or resized. A graph works on fixed "
              "addresses, so keep its inputs alive and copy_ new values into them.");
  return live;
}

bool Place::adopt(const c10::Storage& storage) {
  const bool fits = is_scratch() && !scratch_ && storage.nbytes() >= bytes_;
  if (fits) {
    scratch_ = storage;
  }
  return fits;
}

std::shared_ptr<Place> Places::of(const c10::Storage& storage) {
  std::shared_ptr<Place>& place = known_[storage.unsafeGetStorageImpl()];
  if (!place) {
    place = std::make_shared<Place>(storage, capture_);
  }
  place->grow_to(storage.nbytes());
  return place;
}

Tensor SavedLaunch::View::tensor(const std::string& user) const {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      place->memory(user), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), strides, offset);
  view._set_conj(is_conj);
  view._set_neg(is_neg);
  return view;
}

c10::IValue SavedLaunch::Value::restored(const std::string& user) const {
  auto next = views.begin();
  return views.empty() ? rest : op::map_tensors(rest, [&](const Tensor& tensor) {
    return tensor.is_same(placeholder()) ? (next++)->tensor(user) : tensor;
  });
}

SavedLaunch::SavedLaunch(const launch::Launch& launch, op::Kernel kernel, bool composed,
                         Places& places)
    : op_(&launch.op), kernel_(std::move(kernel)), is_step_(launch.is_step), composed_(composed) {
  const c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset);
  for (const c10::IValue& argument : launch.arguments) {
    arguments_.push_back(save(argument, places));
  }
  for (const c10::IValue& result : launch.results) {
    results_.push_back(save(result, places));
  }
}

SavedLaunch::Value SavedLaunch::save(const c10::IValue& value, Places& places) const {
  Value saved;
  saved.rest = op::map_tensors(value, [&](const Tensor& x) {
    if (has_place(x)) {
      saved.views.push_back({places.of(x.storage()), x.dtype(), at::DimVector(x.sizes()),
                             at::DimVector(x.strides()), x.storage_offset(), x.is_conj(),
                             x.is_neg()});
      return placeholder();
    }
    // A kernel gets the host's values at capture, while a copy reads the host's memory each time.
    return x.is_cpu() && !op_->any_device ? x.clone() : x.tensor_data();
  });
  return saved;
}

void SavedLaunch::replace(size_t position, c10::IValue value) {
  const auto is_on_card = [](const Tensor& x) { return !x.is_cpu(); };
  TORCH_CHECK_NOT_IMPLEMENTED(
      arguments_.at(position).views.empty() && !op::any_tensor(value, is_on_card),
      "Updating the device tensor ", op_->arguments[position].name,
      " is not simulated. Copy the new values into the captured one.");
  arguments_[position].rest = std::move(value);
}

std::vector<std::shared_ptr<Place>> SavedLaunch::places() const {
  std::vector<std::shared_ptr<Place>> all;
  for (const auto* values : {&arguments_, &results_}) {
    for (const Value& value : *values) {
      std::ranges::transform(value.views, std::back_inserter(all), &View::place);
    }
  }
  return all;
}

void SavedLaunch::run() const {
  c10::Stack stack;
  stack.reserve(arguments_.size());
  for (const Value& argument : arguments_) {
    stack.push_back(argument.restored(op_->name));
  }
  std::optional<rules::Steps> inside_another;
  if (is_step_) {
    inside_another.emplace();
  }
  launch::Launch launch(*op_, stack);
  if (composed_) {
    for (const Value& result : results_) {
      launch.results.push_back(result.restored(op_->name));
    }
  }
  launch.run(kernel_);
  for (size_t i = 0; !composed_ && i < results_.size(); ++i) {
    if (!op_->returned[i]) {
      deliver(launch.results[i], results_[i]);
    }
  }
}

void SavedLaunch::deliver(const c10::IValue& computed, const Value& saved) const {
  const auto require = [&](bool as_captured) {
    TORCH_CHECK_NOT_IMPLEMENTED(as_captured, "Replaying this call of ", op_->name,
                                " is not simulated: it returns other sizes or numbers than it did "
                                "at capture.");
  };
  require(!computed.isInt() || computed == saved.rest);
  auto next = saved.views.begin();
  op::for_each_tensor(computed, [&](const Tensor& result) {
    if (!has_place(result)) {
      return;
    }
    require(next != saved.views.end() && result.sizes().equals(next->sizes));
    const View& view = *next++;
    const bool is_laid_out_alike =
        result.dtype() == view.dtype && result.strides().equals(view.strides) &&
        result.storage_offset() == view.offset && result.is_conj() == view.is_conj &&
        result.is_neg() == view.is_neg;
    if (is_laid_out_alike && result.storage().unique() && view.place->adopt(result.storage())) {
      return;
    }
    const Tensor target = view.tensor(op_->name);
    if (!is_laid_out_alike || !target.is_alias_of(result)) {
      const host::Scope on_the_host(target.device().index());
      host::alias(target, /*written=*/true).copy_(host::alias(result, /*written=*/false));
    }
  });
  require(next == saved.views.end());
}

}  // namespace npu_sim::graph
