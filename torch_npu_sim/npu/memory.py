"""Memory statistics and limits. The figures come from torch.accelerator."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_npu_sim import _C
from torch_npu_sim.npu.devices import Device, card_index

_Result = TypeVar("_Result")


def _for_any_device_form(function: Callable[[int], _Result]) -> Callable[..., _Result]:
    def call(device: Device = None) -> _Result:
        _C.rules()  # Until the device is initialised, torch.accelerator reports nothing.
        return function(card_index(device))

    call.__name__, call.__doc__ = function.__name__, function.__doc__
    return call


empty_cache = torch.accelerator.empty_cache
memory_stats: Callable[..., dict[str, Any]] = _for_any_device_form(torch.accelerator.memory_stats)
memory_allocated = _for_any_device_form(torch.accelerator.memory_allocated)
memory_reserved = _for_any_device_form(torch.accelerator.memory_reserved)
max_memory_allocated = _for_any_device_form(torch.accelerator.max_memory_allocated)
max_memory_reserved = _for_any_device_form(torch.accelerator.max_memory_reserved)
mem_get_info = _for_any_device_form(torch.accelerator.get_memory_info)
reset_peak_memory_stats = _for_any_device_form(torch.accelerator.reset_peak_memory_stats)
reset_max_memory_allocated = reset_peak_memory_stats
reset_accumulated_memory_stats = _for_any_device_form(
    torch.accelerator.reset_accumulated_memory_stats
)


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    _C.set_memory_fraction(fraction, card_index(device))
