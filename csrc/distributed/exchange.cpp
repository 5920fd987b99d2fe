#include "distributed/exchange.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "runtime/streams/queue.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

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

}  // namespace

int Exchange::run(c10d::Backend& gloo, at::TensorList sent, at::TensorList received) const {
  const int rank = gloo.getRank();
  std::vector<Header> outgoing(sent.size());
  std::vector<Header> incoming(received.size());
  Works headers(received.size());
  Works rest;
  const auto send = [&](Tensor tensor, int peer) {
    std::vector tensors{std::move(tensor)};
    rest.push_back(gloo.send(tensors, peer, tag));
  };
  const auto receive = [&](Tensor tensor, int peer) {
    std::vector tensors{std::move(tensor)};
    return peer == kAnyRank ? gloo.recvAnysource(tensors, tag) : gloo.recv(tensors, peer, tag);
  };
  const auto wait = [&](c10d::Work& work) {
    const runtime::Queue::Waiting waiting;
    work.wait(timeout);
  };

  for (size_t i = 0; i < received.size(); ++i) {
    headers[i] = peers[i] == rank ? nullptr : receive(incoming[i].bytes(), peers[i]);
  }
  for (size_t i = 0; i < sent.size(); ++i) {
    Header& header = outgoing[i] = {purpose, sent[i], seat};
    if (peers[i] == rank) {
      continue;
    }
    if (header.holds_tensor()) {
      header.held().view(sent[i].sizes()).copy_(sent[i]);
    }
    send(header.bytes(), peers[i]);
    if (!header.holds_tensor()) {
      send(sent[i].resolve_conj().resolve_neg().contiguous(), peers[i]);
    }
  }

  // A message that is not the one expected is still taken, so that its sender can go on.
  std::string disagreement;
  std::vector<std::pair<Tensor, Tensor>> copies;
  std::vector seats{seat};
  int sender = rank;
  for (size_t i = 0; i < received.size(); ++i) {
    const bool is_own = peers[i] == rank;
    if (!is_own) {
      wait(*headers[i]);
      seats.push_back(incoming[i].seat);
    }
    sender = is_own ? rank : headers[i]->sourceRank();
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
      rest.push_back(receive(values, sender));
    }
    if (!agrees) {
      disagreement = c10::str("rank ", sender, " sends ", header.text(), ", but rank ", rank,
                              " expects ", expected.text());
    } else if (values.const_data_ptr() != received[i].const_data_ptr()) {
      copies.emplace_back(received[i], values);
    }
  }
  for (const auto& work : rest) {
    wait(*work);
  }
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
