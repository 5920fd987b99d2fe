#include "runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "chip/settings.h"
#include "kernels/dispatch.h"
#include "runtime/device.h"
#include "simd/split_mix.h"

namespace npu_sim::runtime {
namespace {

// PyTorch expects offsets to be multiples of 4.
constexpr uint64_t kOffsetPerOp = 4;

struct State {
  uint64_t seed;
  uint64_t offset;
};

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex card, State state)
      : GeneratorImpl(c10::Device(kNpu, card), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(std::make_shared<Position>(state.seed, state.offset)) {}

  State advance() { return {state_->seed, state_->offset.fetch_add(kOffsetPerOp)}; }

  void set_current_seed(uint64_t seed) override {
    state_->seed = seed;
    state_->offset = 0;
  }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetPerOp == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }
  uint64_t get_offset() const override { return state_->offset; }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size: expected ", sizeof(State),
                " bytes, but got ", bytes.numel());
    State state{};
    std::memcpy(&state, bytes.data(), sizeof(State));
    state_->seed = state.seed;
    state_->offset = state.offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const State state{state_->seed, state_->offset};
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  // These two share the position with another generator, where the two above copy it.
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    const auto* own = dynamic_cast<const Generator*>(other.get());
    TORCH_CHECK(own != nullptr, "Expected a NPU Generator");
    state_ = own->state_;
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto twin = c10::make_intrusive<Generator>(device().index(), State{});
    twin->state_ = state_;
    return twin;
  }

 protected:
  Generator* clone_impl() const override {
    return new Generator(device().index(), {state_->seed, state_->offset});
  }

 private:
  struct Position {
    Position(uint64_t first_seed, uint64_t first_offset) : seed(first_seed), offset(first_offset) {}
    std::atomic<uint64_t> seed;
    std::atomic<uint64_t> offset;
  };

  std::shared_ptr<Position> state_;
};

// The engine's own seeding takes only 32 bits, and longer than a tiny op.
at::mt19937 engine_for(State state) {
  static const at::mt19937 prototype;
  at::mt19937_data_pod data = prototype.data();
  // SplitMix maps 0 to 0, so the seed 0 would start with zeros.
  const uint64_t offset = std::max<uint64_t>(state.offset, 1);
  kernels::loops().random_words(simd::split_mix(simd::split_mix(state.seed) + offset),
                                data.state_.data(), sizeof(data.state_) / sizeof(uint64_t));
  data.left_ = static_cast<int>(data.state_.size()) + 1;  // These words are the first outputs.
  data.next_ = 0;
  at::mt19937 engine = prototype;
  engine.set_data(data);
  return engine;
}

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
  return at::make_generator<Generator>(card, State{c10::default_rng_seed_val, 0});
}

const at::Generator& host_generator(uint64_t seed, uint64_t offset) {
  thread_local const at::Generator host = at::detail::createCPUGenerator();
  auto* cpu = host.get<at::CPUGeneratorImpl>();
  cpu->set_engine(engine_for({seed, offset}));
  cpu->set_next_float_normal_sample(std::nullopt);
  cpu->set_next_double_normal_sample(std::nullopt);
  return host;
}

const at::Generator& next_host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '", generator.device().type(),
              "'");
  const State state = generator.get<Generator>()->advance();
  return host_generator(state.seed, state.offset);
}

}  // namespace npu_sim::runtime
