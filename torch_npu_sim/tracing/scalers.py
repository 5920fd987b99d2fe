"""What the GradScaler that is updating its scale has to tell."""

import inspect
import itertools
import math
import traceback
import weakref

import torch
import torch.distributed as dist

from npu_sim_tools.findings import Finding
from npu_sim_tools.ledger import FailedStep
from torch_npu_sim import _C
from torch_npu_sim.npu.amp import GradScaler

MODULES = ("torch.amp.", "torch.distributed.fsdp.sharded_grad_scaler")
"""Where the scalers' own ops come from."""
_SMALLEST_FP16 = 2.0**-24

_numbers: weakref.WeakKeyDictionary[torch.amp.GradScaler, int] = weakref.WeakKeyDictionary()
_unused_numbers = itertools.count(1)


def updating_scaler() -> torch.amp.GradScaler | None:
    """None if the program calls `torch._amp_update_scale_` itself."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        candidate = frame.f_locals.get("self") if frame.f_code.co_name == "update" else None
        if isinstance(candidate, torch.amp.GradScaler):
            return candidate
    return None


def number_of(scaler: torch.amp.GradScaler | None) -> int:
    """Unlike its id, this is not reused."""
    return 0 if scaler is None else _numbers.setdefault(scaler, next(_unused_numbers))


def failure_of(
    scaler: torch.amp.GradScaler | None, update: Finding, backed_off: bool
) -> FailedStep | None:
    if scaler is None or scaler._scale is None:
        return FailedStep(update, tolerated=1, scale=math.nan) if backed_off else None
    scale = float(_C.host_alias(scaler._scale))
    if scale < _SMALLEST_FP16:  # No gradient is left to overflow, so a step only seems to succeed.
        return FailedStep(update, tolerated=0, scale=scale)
    return FailedStep(update, _backoffs_per_growth(scaler), scale) if backed_off else None


def _backoffs_per_growth(scaler: torch.amp.GradScaler) -> int:
    """How many skipped steps bring a scale that has just grown back to one that worked."""
    if not 0 < scaler._backoff_factor < 1 < scaler._growth_factor < math.inf:
        return 1
    return math.ceil(round(-math.log(scaler._growth_factor, scaler._backoff_factor), 6)) or 1


def flag_hazard(scaler: torch.amp.GradScaler | None) -> str | None:
    """What a stock scaler shares the overflow flag with, and should not."""
    if scaler is None or isinstance(scaler, GradScaler) or not _C.rules().saturate:
        return None
    if any(each.__name__ == "ShardedGradScaler" for each in type(scaler).__mro__):
        return None  # FSDP's scaler shares what it finds between the ranks.
    if (optimizers := len(scaler._per_optimizer_states)) > 1:
        return f"{optimizers} optimizers: only the first sees an overflow"
    if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
        return f"{ranks} ranks: only the rank that overflowed skips the step"
    return None
