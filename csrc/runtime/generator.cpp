#include "runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <vector>

#include "chip/settings.h"
#include "runtime/device.h"

namespace npu_sim::runtime {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex card, at::Generator host)
      : GeneratorImpl(c10::Device(kNpu, card), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override { locked()->set_current_seed(seed); }
  uint64_t current_seed() const override { return locked()->current_seed(); }
  uint64_t seed() override { return locked()->seed(); }
  void set_state(const c10::TensorImpl& state) override { locked()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return locked()->get_state(); }

  // Pickling a generator stores an offset beside the state, and the state already says it all.
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        offset == 0, "Generator offsets are not simulated; use get_state and set_state.");
  }

 private:
  // Kernels lock the host generator, not this one.
  struct Locked {
    std::scoped_lock<std::mutex> lock;
    c10::GeneratorImpl* host;
    c10::GeneratorImpl* operator->() const { return host; }
  };

  Locked locked() const {
    c10::GeneratorImpl* host = host_.unsafeGetGeneratorImpl();
    return {std::scoped_lock(host->mutex_), host};
  }

  Generator* clone_impl() const override {
    return new Generator(device().index(), at::Generator(locked()->clone()));
  }

  at::Generator host_;
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex card) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    const uint64_t seed = c10::detail::getNonDeterministicRandom();
    for (c10::DeviceIndex each = 0; each < chip::kMaxCards; ++each) {
      all->emplace_back(new_generator(each)).set_current_seed(seed + each);
    }
    return all;
  }();
  return generators->at(card == -1 ? current_card() : card);
}

at::Generator new_generator(c10::DeviceIndex card) {
  return at::make_generator<Generator>(card, at::detail::createCPUGenerator());
}

const at::Generator& host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<Generator>()->host();
}

}  // namespace npu_sim::runtime
