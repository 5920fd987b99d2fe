#include "distributed/seat.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "chip/op_records.h"
#include "rules/refusal.h"

namespace npu_sim::distributed {
namespace {

// hicann/hccl, docs/zh/user_guide/hccl_env/HCCL_NPU_SOCKET_PORT_RANGE.md.
constexpr std::string_view kReadsPortRange = "A2,A3,A5";

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

// One host can play several nodes, which the launchers' variables then tell apart.
uint64_t this_node() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return std::hash<std::string>()(c10::str(host.data(), "/", boot, "/", variable("GROUP_RANK"), "/",
                                           variable("NODE_RANK"), "/", variable("CROSS_RANK")));
}

int physical_card_of(c10::DeviceIndex card) {
  std::istringstream list{std::string(variable("ASCEND_RT_VISIBLE_DEVICES"))};
  int id = 0;
  for (int index = 0; list >> id; ++index, list.ignore()) {
    if (index == card) {
      return id;
    }
  }
  return card;
}

}  // namespace

Seat Seat::of(int rank, c10::DeviceIndex card) {
  return {.node = this_node(),
          .physical_card = physical_card_of(card),
          .rank = rank,
          .has_own_port = !variable("HCCL_NPU_SOCKET_PORT_RANGE").empty() &&
                          chip::includes(kReadsPortRange, *runtime::rules().chip.family)};
}

void check_seats(std::span<Seat> seats) {
  std::ranges::sort(seats, {}, [](const Seat& seat) {
    return std::tuple(seat.has_own_port, seat.node, seat.physical_card, seat.rank);
  });
  const auto clash = std::ranges::adjacent_find(seats, [](const Seat& a, const Seat& b) {
    return a.node == b.node && a.physical_card == b.physical_card && !b.has_own_port;
  });
  if (clash != seats.end()) {
    rules::refuse(
        "c10d::init_communicator", nullptr,
        c10::str("HCCL function error: hcclCommInitRootInfoConfig. EI0019: Failed to bind the IP "
                 "port 16666: ranks ",
                 clash[0].rank, " and ", clash[1].rank, " both use card ", clash->physical_card,
                 ". Give each rank its own card, with `npu-sim run --devices N` and "
                 "torch.npu.set_device(local_rank)."));
  }
}

}  // namespace npu_sim::distributed
