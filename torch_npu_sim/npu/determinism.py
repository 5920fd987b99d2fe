"""torch_npu's levels of determinism. Our kernels are the CPU's, so all above 0 are alike."""

import torch


def set_deterministic_level(level: int) -> None:
    if isinstance(level, bool) or not isinstance(level, int):
        raise TypeError(f"The deterministic level must be an int, but got {level!r}")
    if (level > 0) != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(level > 0)
