#include "distributed/links.h"

#include <c10/util/Exception.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace npu_sim::distributed {
namespace {

// Moves what the socket will take or give without waiting.
void move_some(int socket, bool sends, std::deque<std::span<char>>& pending, size_t peer) {
  while (!pending.empty()) {
    std::span<char>& bytes = pending.front();
    const ssize_t moved =
        sends ? send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
              : recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
      return;
    }
    TORCH_CHECK_WITH(DistBackendError, moved > 0, "hccl: the connection to rank ", peer,
                     " is closed. That rank has ended, or an earlier call of this group failed.");
    bytes = bytes.subspan(moved);
    if (bytes.empty()) {
      pending.pop_front();
    }
  }
}

}  // namespace

Links::~Links() { std::ranges::for_each(sockets_, close); }

void Links::cut() const {
  for (const int socket : sockets_) {
    shutdown(socket, SHUT_RDWR);
  }
}

Links::Transfers::~Transfers() {
  if (!is_done()) {
    links_.cut();
  }
}

bool Links::Transfers::is_done() const { return std::ranges::all_of(peers_, &Peer::is_done); }

void Links::Transfers::finish_receiving(int peer, std::chrono::milliseconds timeout) {
  while (!peers_[peer].incoming.empty()) {
    advance(timeout);
  }
}

void Links::Transfers::finish(std::chrono::milliseconds timeout) {
  while (!is_done()) {
    advance(timeout);
  }
}

void Links::Transfers::advance(std::chrono::milliseconds timeout) {
  std::vector<pollfd> watched;
  for (size_t i = 0; i < peers_.size(); ++i) {
    const int events =
        (peers_[i].outgoing.empty() ? 0 : POLLOUT) | (peers_[i].incoming.empty() ? 0 : POLLIN);
    watched.push_back({events == 0 ? -1 : links_.sockets_[i], static_cast<int16_t>(events), 0});
  }
  const auto limit = static_cast<int>(std::min<int64_t>(timeout.count(), INT_MAX));
  const int ready = poll(watched.data(), watched.size(), limit > 0 ? limit : -1);
  TORCH_CHECK_WITH(DistBackendError, ready != 0, "hccl: Timed out after ", limit,
                   " ms of waiting for rank ",
                   std::ranges::find_if_not(peers_, &Peer::is_done) - peers_.begin(),
                   ". Every rank must make the same calls.");
  TORCH_CHECK(ready > 0 || errno == EINTR, "hccl: poll failed with errno ", errno);
  for (size_t i = 0; i < peers_.size(); ++i) {
    if (watched[i].revents != 0) {
      move_some(links_.sockets_[i], /*sends=*/true, peers_[i].outgoing, i);
      move_some(links_.sockets_[i], /*sends=*/false, peers_[i].incoming, i);
    }
  }
}

}  // namespace npu_sim::distributed
