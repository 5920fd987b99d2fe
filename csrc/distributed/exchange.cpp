#include "distributed/exchange.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <map>

#include "runtime/streams/queue.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;

// Goes ahead of a tensor, or holds it if it is small.
struct Header {
  Header() = default;
  Header(const std::string& what, const Tensor& tensor, Seat sender)
      : seat(sender), count(tensor.numel()), dtype(tensor.scalar_type()) {
    what.copy(purpose.data(), purpose.size() - 1);
  }

  [[nodiscard]] bool holds_tensor() const {
    return count * c10::elementSize(dtype) <= small.size();
  }
  Tensor held() { return at::from_blob(small.data(), {count}, dtype); }
  Tensor bytes() { return at::from_blob(this, {sizeof(Header)}, at::kByte); }

  [[nodiscard]] bool agrees_with(const Header& other) const {
    return purpose == other.purpose && count == other.count && (count == 0 || dtype == other.dtype);
  }
  [[nodiscard]] std::string text() const {
    return c10::str(count == 0 ? "nothing" : c10::str(count, " ", dtype, " elements"), " for ",
                    purpose.data());
  }

  alignas(16) std::array<char, 2048> small{};
  std::array<char, 96> purpose{};
  Seat seat;
  int64_t count = 0;
  at::ScalarType dtype = at::kByte;
};

// Moves the bytes of contiguous tensors, over the exchange's links or else by Gloo.
class Carrier {
 public:
  Carrier(const Exchange& exchange, c10d::Backend& gloo) : exchange_(exchange), gloo_(gloo) {
    if (exchange.links) {
      local_.emplace(*exchange.links);
    }
  }

  void send(Tensor tensor, int peer) {
    std::vector tensors{std::move(tensor)};
    if (local_) {
      local_->send(peer, hold(tensors[0]));
    } else {
      sending_.push_back(gloo_.send(tensors, peer, exchange_.tag));
    }
  }

  // One at a time for each peer.
  void receive(Tensor tensor, int peer) {
    std::vector tensors{std::move(tensor)};
    if (local_) {
      local_->receive(peer, hold(tensors[0]));
    } else {
      receiving_[peer] = peer == kAnyRank ? gloo_.recvAnysource(tensors, exchange_.tag)
                                          : gloo_.recv(tensors, peer, exchange_.tag);
    }
  }

  void finish_receiving(int peer) {
    const runtime::Queue::Waiting waiting;
    if (local_) {
      local_->finish_receiving(peer, exchange_.timeout);
    } else {
      receiving_.at(peer)->wait(exchange_.timeout);
      receiving_.erase(peer);
    }
  }

  void finish() {
    while (!receiving_.empty()) {
      finish_receiving(receiving_.begin()->first);
    }
    const runtime::Queue::Waiting waiting;
    if (local_) {
      local_->finish(exchange_.timeout);
    }
    for (const auto& work : sending_) {
      work->wait(exchange_.timeout);
    }
  }

 private:
  std::span<char> hold(const Tensor& tensor) {
    held_.push_back(tensor);
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a tensor that is sent is only read.
    return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), tensor.nbytes()};
  }

  const Exchange& exchange_;
  c10d::Backend& gloo_;
  std::optional<Links::Transfers> local_;
  std::vector<Tensor> held_;
  std::vector<c10::intrusive_ptr<c10d::Work>> sending_;
  std::map<int, c10::intrusive_ptr<c10d::Work>> receiving_;
};

}  // namespace

int Exchange::run(c10d::Backend& gloo, at::TensorList sent, at::TensorList received) const {
  const int rank = gloo.getRank();
  std::vector<Header> outgoing(sent.size());
  std::vector<Header> incoming(received.size());
  Carrier carrier(*this, gloo);
  for (size_t i = 0; i < received.size(); ++i) {
    if (peers[i] != rank) {
      carrier.receive(incoming[i].bytes(), peers[i]);
    }
  }
  for (size_t i = 0; i < sent.size(); ++i) {
    Header& header = outgoing[i] = {purpose, sent[i], seat};
    if (peers[i] == rank) {
      continue;
    }
    if (header.holds_tensor()) {
      header.held().view(sent[i].sizes()).copy_(sent[i]);
    }
    carrier.send(header.bytes(), peers[i]);
    if (!header.holds_tensor()) {
      carrier.send(sent[i].resolve_conj().resolve_neg().contiguous(), peers[i]);
    }
  }

  // A message that is not the one expected is still taken, so that its sender can go on.
  std::string disagreement;
  std::vector<std::pair<Tensor, Tensor>> copies;
  std::vector seats{seat};
  int sender = rank;
  for (size_t i = 0; i < received.size(); ++i) {
    const bool is_own = peers[i] == rank;
    sender = rank;
    if (!is_own) {
      carrier.finish_receiving(peers[i]);
      seats.push_back(incoming[i].seat);
      sender = incoming[i].seat.rank;
    }
    Header& header = is_own ? outgoing[i] : incoming[i];
    const Header expected(purpose, received[i], seat);
    const bool agrees = header.agrees_with(expected);
    Tensor values = is_own ? sent[i] : Tensor();
    if (!is_own && header.holds_tensor()) {
      values = header.held();
    } else if (!is_own) {
      const bool direct =
          agrees && received[i].is_contiguous() && !received[i].is_conj() && !received[i].is_neg();
      values = direct ? received[i] : at::empty({header.count}, header.dtype);
      carrier.receive(values, sender);
    }
    if (!agrees) {
      disagreement = c10::str("rank ", sender, " sends ", header.text(), ", but rank ", rank,
                              " expects ", expected.text());
    } else if (values.const_data_ptr() != received[i].const_data_ptr()) {
      copies.emplace_back(received[i], values);
    }
  }
  carrier.finish();
  check_seats(seats);
  TORCH_CHECK(disagreement.empty(), "hccl: mismatch between ranks: ", disagreement,
              ". Every rank must make the same call, with the same size and dtype. (EI0005: The "
              "arguments for collective communication are inconsistent between ranks)");
  for (const auto& [place, values] : copies) {
    place.copy_(values.reshape(place.sizes()));
  }
  return sender;
}

}  // namespace npu_sim::distributed
