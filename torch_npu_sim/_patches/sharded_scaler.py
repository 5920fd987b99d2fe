"""Makes FSDP's ShardedGradScaler work on the device, as torch_npu does.

torch_npu replaces the class. We change it in place, which also reaches those who imported it first.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from torch_npu_sim import _C
from torch_npu_sim._patches.on_import import on_import
from torch_npu_sim.npu.amp import check_takes_scaler
from torch_npu_sim.npu.devices import is_available


def _patch_class(module: ModuleType) -> None:
    scaler = module.ShardedGradScaler
    stock_init, stock_unscale, stock_step = scaler.__init__, scaler._unscale_grads_, scaler.step

    @functools.wraps(stock_init)
    def init(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        # On "cuda", the default, it would disable itself.
        stock_init(self, "npu" if device == "cuda" and is_available() else device, *args, **kwargs)

    @functools.wraps(stock_unscale)
    def unscale(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Saturated gradients look finite, and the device's check, which asks the flag, does not
        # run on a rank whose gradients are offloaded to the CPU, or which has none.
        found = stock_unscale(self, *args, **kwargs)
        device = self._scale.device
        if device.type == "npu" and _C.take_overflow_flag(device.index):
            next(iter(found.values())).fill_(1)
        # Fused Adam subtracts these from its step counts, which have no dimensions.
        return {where: flag.view(()) for where, flag in found.items()}

    @functools.wraps(stock_step)
    def step(self: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._enabled and self._device == "npu":
            # The class's step, since accelerate wraps the object's in one that takes anything.
            check_takes_scaler(optimizer, type(optimizer).step, "ShardedGradScaler")
        # The ranks agree on an overflow in unscale_, which a fused optimizer would bypass.
        if self._enabled and self._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY:
            self.unscale_(optimizer)
        return stock_step(self, optimizer, *args, **kwargs)

    scaler.__init__, scaler._unscale_grads_, scaler.step = init, unscale, step


def patch() -> None:
    on_import("torch.distributed.fsdp.sharded_grad_scaler", _patch_class)
