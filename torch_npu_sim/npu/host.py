"""The helpers of torch_npu.utils that act on the host."""

import os
import pickle
from typing import Any

import torch

__all__ = ["reset_thread_affinity", "save_async", "set_thread_affinity"]

_FIRST_CORES = os.sched_getaffinity(0)


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """Binds the calling thread to the cores `[first, last]`, or to a list of such ranges."""
    if core_range is None:
        reset_thread_affinity()
        return
    is_nested = isinstance(core_range, list) and core_range and isinstance(core_range[0], list)
    ranges: Any = core_range if is_nested else [core_range]
    cores: set[int] = set()
    for each in ranges:
        match each:
            case [int(first), int(last)] if 0 <= first <= last:
                cores.update(range(first, last + 1))
            case _:
                raise ValueError(f"Invalid core range: {each}. Give [first, last], counted from 0")
    os.sched_setaffinity(0, cores)


def reset_thread_affinity() -> None:
    os.sched_setaffinity(0, _FIRST_CORES)


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """Like all work on a stream here, it finishes before it returns."""
    if not _use_new_zipfile_serialization:
        raise RuntimeError("save_async does not take _use_new_zipfile_serialization=False")
    torch.save(obj, f, pickle_module, pickle_protocol, True, _disable_byteorder_record)
