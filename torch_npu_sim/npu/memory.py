"""Memory statistics and limits."""

import warnings
from collections import OrderedDict
from typing import Any

import torch

from npu_sim_tools.chips import table
from torch_npu_sim import _C
from torch_npu_sim._not_simulated import importable_only
from torch_npu_sim.npu.devices import Device, card_index, existing_card


def memory_stats(device: Device = None) -> OrderedDict[str, int]:
    """Empty until the device is first used, as in torch_npu."""
    return OrderedDict(_C.memory_stats(card_index(device)) if _C.is_initialized() else {})


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, last = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[last] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def _warn_renamed(old: str, new: str) -> None:
    warnings.warn(f"torch.npu.{old} has been renamed to {new}", DeprecationWarning, stacklevel=3)


def memory_cached(device: Device = None) -> int:
    _warn_renamed("memory_cached", "memory_reserved")
    return memory_reserved(device)


def max_memory_cached(device: Device = None) -> int:
    _warn_renamed("max_memory_cached", "max_memory_reserved")
    return max_memory_reserved(device)


_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
}


def _amount(value: int, is_size: bool) -> str:
    units = ["B", "KB", "MB", "GB", "TB"] if is_size else [""]
    while value >= 768 * 1024 and len(units) > 1:
        value, units = value // 1024, units[1:]
    return f"{value} {units[0]}".strip()


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    card = card_index(device)
    stats = memory_stats(card)
    rows: list[tuple[str, ...]] = [("Metric", "Cur Usage", "Peak Usage", "Tot Alloc", "Tot Freed")]
    for key, title in _SUMMARY_ROWS.items():
        pools = {"all": title, "large_pool": "  from large pool", "small_pool": "  from small pool"}
        for pool in ["all"] if abbreviated else pools:
            values = (stats[f"{key}.{pool}.{x}"] for x in ("current", "peak", "allocated", "freed"))
            rows.append((pools[pool], *(_amount(value, "bytes" in key) for value in values)))
    return (
        f"PyTorch NPU memory summary, device ID {card}\n"
        f"NPU OOMs: {stats['num_ooms']}, npuMalloc retries: {stats['num_alloc_retries']}\n"
        f"{table(rows)}\n"
    )


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    return _C.memory_info(existing_card(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    _C.reset_peak_stats(card_index(device))


reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    _C.reset_total_stats(card_index(device))


def empty_cache() -> None:
    _C.empty_cache()


def host_empty_cache() -> None:
    """Pinned memory has no cache of its own here, so there is none to release."""


NPUPluggableAllocator = importable_only("torch.npu.NPUPluggableAllocator")
MemPool = importable_only("torch.npu.MemPool")
change_current_allocator = importable_only("torch.npu.change_current_allocator")
use_mem_pool = importable_only("torch.npu.use_mem_pool")

_raw_blocks: dict[int, torch.UntypedStorage] = {}


def caching_allocator_alloc(
    size: int, device: Device = None, stream: torch.Stream | int | None = None
) -> int:
    block = torch.UntypedStorage(size, device=torch.device("npu", existing_card(device)))
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_blocks.pop(mem_ptr, None) is None and mem_ptr != 0:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x}")


def get_allocator_backend() -> str:
    return "native"


def _set_allocator_settings(settings: str) -> None:
    _C.set_allocator_settings(settings)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return _C.memory_fraction(card_index(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    _C.set_memory_fraction(fraction, card_index(device))
