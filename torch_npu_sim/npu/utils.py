"""The numerics mode and the overflow flag."""

import math
import warnings

import torch

from torch_npu_sim import _C
from torch_npu_sim.npu.devices import current_device, get_soc_version
from torch_npu_sim.npu.versions import _is_gte_cann_version, get_cann_version

__all__ = [
    "_is_gte_cann_version",
    "clear_npu_overflow_flag",
    "get_cann_version",
    "get_npu_overflow_flag",
    "get_soc_version",
    "is_support_inf_nan",
    "npu_check_overflow",
]


def is_support_inf_nan() -> bool:
    """True in INF_NAN mode, and False in saturation mode. Initialises the device."""
    return not _C.rules().saturate


def get_npu_overflow_flag() -> bool:
    """Reads the current card's flag without clearing it. Only for saturation mode."""
    if is_support_inf_nan():
        raise RuntimeError(
            "Unsupported api when soc_version >= Ascend910B1, please use npu_check_overflow"
        )
    return _C.overflow_flag(current_device())


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn(
            "When soc_version >= Ascend910B1, clear_npu_overflow_flag is useless. "
            "Please remove it.",
            stacklevel=2,
        )
    else:
        _C.take_overflow_flag(current_device())


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    """In INF_NAN mode, whether `grad` is not finite. Otherwise reads and clears the flag."""
    if not is_support_inf_nan():
        return _C.take_overflow_flag(current_device())
    if isinstance(grad, torch.Tensor):
        return not math.isfinite(grad.detach().float().sum())
    if isinstance(grad, float):
        return not math.isfinite(grad)
    raise RuntimeError("Unsupported type.")
