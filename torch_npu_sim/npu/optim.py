"""torch_npu's fused optimizers that have PyTorch's formulas, with limits of their own."""

from collections.abc import Callable
from typing import Any

import torch

__all__ = ["NpuFusedAdadelta", "NpuFusedAdam", "NpuFusedAdamW", "NpuFusedRMSprop", "NpuFusedSGD"]


class _Fused(torch.optim.Optimizer):
    def _trained(self) -> list[torch.Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.grad is not None]

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for parameter in self._trained():
            if parameter.dtype not in (torch.float32, torch.float16):
                raise TypeError(
                    "Fused optimizer's parameters must be either float32 or float16, but received "
                    f"{parameter.dtype}"
                )
        return super().step(closure)

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(self._trained(), max_norm, norm_type)


class NpuFusedAdadelta(_Fused, torch.optim.Adadelta):
    pass


class NpuFusedAdam(_Fused, torch.optim.Adam):
    pass


class NpuFusedAdamW(_Fused, torch.optim.AdamW):
    pass


class NpuFusedRMSprop(_Fused, torch.optim.RMSprop):
    pass


class NpuFusedSGD(_Fused, torch.optim.SGD):
    pass
