// Device memory: host memory that is charged to a card.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>

#include <string>

#include "compat/allocators.h"

namespace npu_sim::runtime {

// Allocates on `card`, and reports on any. PyTorch's own entry point allocates on the current card.
compat::DeviceAllocator* card_allocator(c10::DeviceIndex card);

// Charges `host` to the card and takes it over. If the card is full, throws and leaves it alone.
c10::DataPtr move_to_card(c10::DataPtr& host, size_t bytes, c10::DeviceIndex card);

bool has_room(size_t bytes, c10::DeviceIndex card);

// For a kernel that asks the host for `bytes`. Throws the card's out-of-memory error if they can
// only be for a result, and that would not fit.
void check_host_request(size_t bytes, c10::DeviceIndex card);

// Keeps the leading bytes.
void resize_storage(c10::StorageImpl& storage, size_t bytes);

// Deterministic mode fills fresh memory only once a program has set fill_uninitialized_memory.
void opt_into_filling_memory();
bool fills_fresh_memory();

double memory_fraction(c10::DeviceIndex card);
void set_memory_fraction(double fraction, c10::DeviceIndex card);
void set_memory_fraction_of_all_cards(double fraction);
size_t take_high_water_mark(c10::DeviceIndex card);

// Called with the message just before a card's out-of-memory error is thrown.
void set_out_of_memory_listener(void (*listener)(const std::string&));

// For fault injection: the allocation after the next `count` fails. Negative turns this off.
void fail_allocation_after(int64_t count);

}  // namespace npu_sim::runtime
