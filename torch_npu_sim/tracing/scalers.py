"""What the GradScaler that is updating its scale has to tell."""

import inspect
import itertools
import math
import weakref

import torch
import torch.distributed as dist

from torch_npu_sim import _C, npu

_numbers: weakref.WeakKeyDictionary[torch.amp.GradScaler, int] = weakref.WeakKeyDictionary()
_unused_numbers = itertools.count(1)


def updating_scaler() -> torch.amp.GradScaler | None:
    """None if the program calls `torch._amp_update_scale_` itself."""
    frame = inspect.currentframe()
    while frame is not None:
        candidate = frame.f_locals.get("self") if frame.f_code.co_name == "update" else None
        if isinstance(candidate, torch.amp.GradScaler):
            return candidate
        frame = frame.f_back
    return None


def number_of(scaler: torch.amp.GradScaler | None) -> int:
    """Unlike its id, this is not reused."""
    return 0 if scaler is None else _numbers.setdefault(scaler, next(_unused_numbers))


def has_collapsed(scaler: torch.amp.GradScaler | None) -> bool:
    """At a scale of 0 no gradient is left to overflow, so a step only seems to succeed."""
    scale = None if scaler is None else scaler._scale
    return scale is not None and _C.host_alias(scale).item() == 0


def backoffs_per_growth(scaler: torch.amp.GradScaler | None) -> int:
    """How many skipped steps bring a scale that has just grown back to one that worked."""
    if scaler is None or not 0 < scaler._backoff_factor < 1 < scaler._growth_factor < math.inf:
        return 1
    return max(math.ceil(round(-math.log(scaler._growth_factor, scaler._backoff_factor), 6)), 1)


def flag_hazard(scaler: torch.amp.GradScaler | None) -> str | None:
    """What a stock scaler shares the overflow flag with, and should not."""
    if scaler is None or isinstance(scaler, npu.amp.GradScaler) or not _C.rules().saturate:
        return None
    if any(each.__name__ == "ShardedGradScaler" for each in type(scaler).__mro__):
        return None  # FSDP's scaler shares what it finds between the ranks.
    if (optimizers := len(scaler._per_optimizer_states)) > 1:
        return f"{optimizers} optimizers: only the first sees an overflow"
    if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
        return f"{ranks} ranks: only the rank that overflowed skips the step"
    return None
