"""Where torch_npu makes torch behave otherwise, so that a program can tell."""

import functools
from typing import Any

import torch
from torch.optim import optimizer
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from torch_npu_sim import _C

_foreach_devices = optimizer._get_foreach_kernels_supported_devices  # type: ignore[attr-defined]
_start_workers = _MultiProcessingDataLoaderIter.__init__


def _foreach_devices_of_chip() -> list[str]:
    lacks = _C.is_initialized() and not _C.rules().chip.family.foreach_default
    return [name for name in _foreach_devices() if not (lacks and name == "npu")]


@functools.wraps(_start_workers)
def _start_workers_after_the_device(*args: Any, **kwargs: Any) -> None:
    # So a forked worker can never use a card, even if the program has not yet done so.
    if not _C.in_bad_fork():
        _C.init()
    _start_workers(*args, **kwargs)


def _fill_memory_only_when_asked() -> None:
    settings: Any = type(torch.utils.deterministic)
    stock = settings.fill_uninitialized_memory

    def set_filling(module: object, fill: bool) -> None:
        stock.fset(module, fill)
        _C.opt_into_filling_memory()

    settings.fill_uninitialized_memory = stock.setter(set_filling)


def _move_modules_by_index_only() -> None:
    stock = torch.nn.Module.npu  # type: ignore[attr-defined]

    @functools.wraps(stock)
    def npu(self: torch.nn.Module, device: object = None) -> Any:
        if isinstance(device, str | torch.device) and _C.rules().strict:
            raise TypeError(
                f"As on a card, Module.npu() takes only a card's index, but got {device!r}. "
                "Use Module.to() for a device or its name."
            )
        return stock(self, device)

    torch.nn.Module.npu = npu  # type: ignore[attr-defined]


def patch() -> None:
    optimizer._get_foreach_kernels_supported_devices = _foreach_devices_of_chip  # type: ignore[attr-defined]
    _MultiProcessingDataLoaderIter.__init__ = _start_workers_after_the_device  # type: ignore[method-assign]
    _fill_memory_only_when_asked()
    _move_modules_by_index_only()
