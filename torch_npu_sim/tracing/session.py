"""Turns the device's events into findings, for every trace that is running."""

import inspect
import os
import threading
import time

import torch
import torch.distributed as dist

from npu_sim_tools.findings import Finding, Kind
from torch_npu_sim import _C, npu
from torch_npu_sim.tracing import sources
from torch_npu_sim.tracing.collector import Trace
from torch_npu_sim.tracing.modules import ModuleTracker

_KINDS = {
    _C.EventKind.OVERFLOW: Kind.OVERFLOW,
    _C.EventKind.SATURATED: Kind.SATURATED,
    _C.EventKind.REFUSED: Kind.REFUSED,
    _C.EventKind.DOWNCAST: Kind.FLOAT64,
    _C.EventKind.OUT_OF_MEMORY: Kind.OUT_OF_MEMORY,
    _C.EventKind.SCALE_UPDATED: Kind.STOCK_GRAD_SCALER,
}


def _calling_scaler() -> torch.amp.GradScaler | None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.amp.grad_scaler":
            candidate = frame.f_locals.get("self")
            if isinstance(candidate, torch.amp.GradScaler):
                return candidate
        frame = frame.f_back
    return None


def _stock_scaler_hazard() -> str | None:
    """What the scaler that is updating shares the overflow flag with, and should not."""
    scaler = _calling_scaler() if _C.rules().saturate else None
    if scaler is None or isinstance(scaler, npu.amp.GradScaler):
        return None
    if (optimizers := len(scaler._per_optimizer_states)) > 1:
        return f"{optimizers} optimizers: only the first sees an overflow"
    if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
        return f"{ranks} ranks: only the rank that overflowed skips the step"
    return None


class _Session:
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.modules = ModuleTracker(self._end_step)
        self._scaler_found_overflow = False
        _C.start_tracing(self._on_event, sources.owner_of)

    def close(self) -> None:
        _C.stop_tracing()
        self.modules.close()

    def measure(self) -> None:
        """Hand the peaks since the last call to the running traces."""
        peaks = _C.take_peaks()
        if not _C.is_initialized():
            return
        memory = max(map(_C.take_high_water_mark, range(_C.card_count())), default=0)
        by_path = {path: peak for n, peak in peaks.items() if (path := self.modules.path(n))}
        capacity = _C.rules().capacity
        for trace in self.traces:
            trace.peak_memory, trace.capacity = max(trace.peak_memory, memory), capacity
            trace.magnitudes.add(by_path)

    def _end_step(self) -> None:
        with _lock:
            self.measure()
            for trace in self.traces:
                trace.magnitudes.end_step()
                trace._changed()

    def _on_event(
        self, event: _C.Event, user: "_C.Line", library: "_C.Line", module: int, backward: bool
    ) -> None:
        if event.kind == _C.EventKind.NON_FINITE_GRADIENTS:
            self._scaler_found_overflow = True
            return
        updates_scale = event.kind == _C.EventKind.SCALE_UPDATED
        detail = _stock_scaler_hazard() if updates_scale else event.message
        finding = Finding(
            kind=_KINDS[event.kind],
            chip=_C.rules().chip.name,
            op="GradScaler.update" if updates_scale else event.op,
            location=sources.location_of(user or library),
            library=sources.location_of(user and library),
            module=self.modules.path(module),
            backward=backward,
            dtype=str(event.dtype).removeprefix("torch.") if event.dtype else None,
            shape=tuple(event.shape),
            elements=0 if updates_scale else event.count,
            input_range=event.input_range,
            saturated=event.saturated,
            detail=detail or "",
            time=time.time(),
        )
        if finding.kind == Kind.FLOAT64 and _torch_asked_for_cast():
            return
        scaler_may_catch = self._scaler_may_catch(finding)
        with _lock:
            self.measure()
            for trace in self.traces:
                if updates_scale:
                    trace._scale_updated(backed_off=event.count > 0)
                if detail is not None:
                    trace._add(finding, scaler_may_catch)
                trace._changed()
        self._scaler_found_overflow &= not updates_scale

    def _scaler_may_catch(self, finding: Finding) -> bool:
        """True for overflows of scaled values. A smaller scale cannot cure the others."""
        return finding.kind in (Kind.OVERFLOW, Kind.SATURATED) and (
            finding.backward
            or self._scaler_found_overflow
            or finding.op.startswith("c10d::")
            or _calling_module().startswith(("torch.amp.", "torch.nn.utils.clip_grad"))
        )


def _calling_module() -> str:
    """The Python module that called the op."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (
        __name__,
        "torch.utils._device",
    ):
        frame = frame.f_back
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _torch_asked_for_cast() -> bool:
    # Module.double() is torch's code, but the user's wish.
    caller = _calling_module()
    return caller.startswith("torch.") and caller != "torch.nn.modules.module"


_lock = threading.RLock()
_session: _Session | None = None


def attach(trace: Trace) -> None:
    global _session
    with _lock:
        _session = _session or _Session()
        _session.measure()
        _session.traces.append(trace)


def detach(trace: Trace) -> None:
    global _session
    with _lock:
        if _session is not None:
            _session.measure()
            _session.traces.remove(trace)
            if not _session.traces:
                _session.close()
                _session = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
