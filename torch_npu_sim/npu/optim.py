"""torch_npu's fused Adam, AdamW and SGD. They have PyTorch's formulas, and limits of their own."""

from collections.abc import Callable
from typing import Any

import torch

__all__ = ["NpuFusedAdam", "NpuFusedAdamW", "NpuFusedSGD"]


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


class NpuFusedAdam(_Fused, torch.optim.Adam):
    pass


class NpuFusedAdamW(_Fused, torch.optim.AdamW):
    pass


class NpuFusedSGD(_Fused, torch.optim.SGD):
    pass
