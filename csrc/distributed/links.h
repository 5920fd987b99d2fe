// Sockets between the ranks of one machine. The caller moves the bytes itself, whereas Gloo has a
// thread that spins on a lock, which stalls a small collective for milliseconds on a busy host.
#pragma once

#include <chrono>
#include <deque>
#include <span>
#include <vector>

namespace npu_sim::distributed {

class Links {
 public:
  // Takes over a connected stream socket for each rank. That of this rank is -1.
  explicit Links(std::vector<int> sockets) : sockets_(std::move(sockets)) {}
  ~Links();
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;

  // Every transfer now fails, here and at the peers.
  void cut() const;

  // The transfers of one exchange; only one may exist at a time. Those of one peer and direction
  // keep their order. Leaving any unfinished cuts the links, whose streams are then out of step.
  class Transfers {
   public:
    explicit Transfers(const Links& links) : links_(links), peers_(links.sockets_.size()) {}
    ~Transfers();
    Transfers(const Transfers&) = delete;
    Transfers& operator=(const Transfers&) = delete;

    void send(int peer, std::span<char> bytes) { peers_[peer].outgoing.push_back(bytes); }
    void receive(int peer, std::span<char> bytes) { peers_[peer].incoming.push_back(bytes); }

    // Both throw if a peer has gone, or if nothing moves for `timeout`.
    void finish_receiving(int peer, std::chrono::milliseconds timeout);
    void finish(std::chrono::milliseconds timeout);

   private:
    struct Peer {
      [[nodiscard]] bool is_done() const { return outgoing.empty() && incoming.empty(); }

      std::deque<std::span<char>> outgoing;
      std::deque<std::span<char>> incoming;
    };

    [[nodiscard]] bool is_done() const;
    void advance(std::chrono::milliseconds timeout);

    const Links& links_;
    std::vector<Peer> peers_;
  };

 private:
  std::vector<int> sockets_;
};

}  // namespace npu_sim::distributed
