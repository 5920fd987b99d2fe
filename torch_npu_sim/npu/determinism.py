"""torch_npu's levels of determinism. Our kernels are the CPU's, so all above 0 are alike."""

from typing import Any

import torch


def set_deterministic_level(level: int) -> None:
    if isinstance(level, bool) or not isinstance(level, int):
        raise TypeError(f"The deterministic level must be an int, but got {level!r}")
    if (level > 0) != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(level > 0)


class _Boundary(torch.autograd.Function):
    """Backward crosses it the other way, and so makes the opposite change."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, enters: bool) -> torch.Tensor:
        ctx.enters = enters
        torch.use_deterministic_algorithms(enters)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.enters)
        return grad, None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> Any:
    return _Boundary.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> Any:
    return _Boundary.apply(tensor, False)
