#include "op/listener.h"

#include <set>

#include "runtime/fork_safe_mutex.h"

namespace npu_sim::op {
namespace {

void set_listening(Listener* listener, bool on) {
  // Never shrinks: an op on another thread may still be reading a list.
  static auto* const known = new std::set<std::vector<Listener*>>;
  const std::scoped_lock lock(runtime::fork_safe_mutex<Listener>());
  std::vector<Listener*> all(listeners().begin(), listeners().end());
  std::erase(all, listener);
  all.insert(all.end(), on ? 1 : 0, listener);
  detail::listeners = &*known->insert(std::move(all)).first;
}

}  // namespace

std::atomic<const std::vector<Listener*>*> detail::listeners = nullptr;

void add_listener(Listener* listener) { set_listening(listener, true); }

void remove_listener(Listener* listener) { set_listening(listener, false); }

bool report(const Finding& finding) {
  bool runs = false;
  for (Listener* listener : listeners()) {
    runs |= listener->on_finding(finding);
  }
  return runs;
}

}  // namespace npu_sim::op
