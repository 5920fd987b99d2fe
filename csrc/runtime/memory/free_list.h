// Allocation is much of a tiny op's time, so each thread keeps small blocks that it has freed.
#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace npu_sim::runtime {

// AddressSanitizer only sees the bounds and lifetimes of blocks that come straight from malloc.
#ifdef __SANITIZE_ADDRESS__
inline constexpr bool kCachesMemory = false;
#else
inline constexpr bool kCachesMemory = true;
#endif

// `Source` has static allocate() and free(block), for blocks of one size.
template <class Source, size_t kCapacity>
class FreeList {
 public:
  static void* allocate() {
    State& list = state_;
    if (list.first == nullptr) {
      thread_local const Opening opening;
      return Source::allocate();
    }
    ++list.room;
    return std::exchange(list.first, list.first->next);
  }

  static void free(void* block) {
    State& list = state_;
    if (list.room == 0) {
      return Source::free(block);
    }
    --list.room;
    list.first = new (block) Link{list.first};
  }

 private:
  struct Link {
    Link* next;
  };

  struct State {
    Link* first;
    size_t room;  // None before the thread's first allocation, and again once it is exiting.
  };

  struct Opening {
    Opening() { state_.room = kCachesMemory ? kCapacity : 0; }
    ~Opening() {
      state_.room = 0;
      while (state_.first != nullptr) {
        Source::free(std::exchange(state_.first, state_.first->next));
      }
    }
  };

  static inline thread_local State state_{};
};

// A base that makes `new` and `delete` of the final class `Object` use a free list.
template <class Object, size_t kCapacity>
class Recycled {
  struct Source {
    static void* allocate() { return ::operator new(sizeof(Object)); }
    static void free(void* block) { ::operator delete(block); }
  };

  Recycled() = default;
  friend Object;

 public:
  static void* operator new(size_t /*bytes*/) { return FreeList<Source, kCapacity>::allocate(); }
  static void operator delete(void* block) { FreeList<Source, kCapacity>::free(block); }
};

}  // namespace npu_sim::runtime
