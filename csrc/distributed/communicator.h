// A process group's communicators. torch_npu makes one for a card at the first call that needs it.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "distributed/seat.h"

namespace npu_sim::distributed {

// ProcessGroupHCCL.Options.hccl_config. Its values tune the transport, so only their types matter.
using Config = std::map<std::string, std::variant<uint32_t, uint64_t, int32_t, std::string>>;

class Communicators {
 public:
  Communicators(int rank, const std::string& group_id, Config config)
      : rank_(rank), default_name_("group_name_" + group_id), config_(std::move(config)) {}

  Seat seat_on(c10::DeviceIndex card);

  // A barrier has no tensor. It takes the card that the group has used, or else the current one.
  Seat seat_for_barrier();

  // These two are for the current card. Without `makes`, one that is not there yet has no name.
  std::string name(bool makes);
  void choose_name(const std::string& name);

  bool is_named(c10::DeviceIndex card, const std::string& name);

  void clear();

 private:
  struct Communicator {
    Seat seat;
    std::string name;
  };

  const Communicator& find_or_make(c10::DeviceIndex card, const std::string& name);

  int rank_;
  std::string default_name_;
  Config config_;
  std::map<c10::DeviceIndex, Communicator> made_;
  std::map<c10::DeviceIndex, std::string> chosen_names_;
};

}  // namespace npu_sim::distributed
