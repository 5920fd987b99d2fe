"""Lets flex_attention take device tensors and obey autocast, as torch_npu does."""

from types import ModuleType
from typing import Any

import torch

from torch_npu_sim._patches.on_import import on_import

_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _accept_the_device(module: Any) -> None:
    validate = module._validate_device

    def validate_other_devices(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "npu":
            validate(query, key, value)

    module._validate_device = validate_other_devices


def _register_autocast(module: ModuleType) -> None:
    def register(op: Any, operands: int) -> None:
        def cast_and_run(*args: Any, **kwargs: Any) -> Any:
            cast = [x.to(torch.get_autocast_dtype("npu")) for x in args[:operands]]
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
                return op(*cast, *args[operands:], **kwargs)

        if _AUTOCAST not in op.py_kernels:  # A newer torch has its own.
            op.py_impl(_AUTOCAST)(cast_and_run)

    register(module.flex_attention, operands=3)
    register(module.flex_attention_backward, operands=0)


def patch() -> None:
    on_import("torch.nn.attention.flex_attention", _accept_the_device)
    on_import("torch._higher_order_ops.flex_attention", _register_autocast)
