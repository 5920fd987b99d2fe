"""Memory statistics and limits."""

from collections import OrderedDict

from torch_npu_sim import _C
from torch_npu_sim.npu.devices import Device, card_index


def memory_stats(device: Device = None) -> OrderedDict[str, int]:
    return OrderedDict(_C.memory_stats(card_index(device)))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    return _C.memory_info(card_index(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    _C.reset_peak_stats(card_index(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    _C.reset_total_stats(card_index(device))


def empty_cache() -> None:
    _C.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    _C.set_memory_fraction(fraction, card_index(device))
