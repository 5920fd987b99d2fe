"""Turns the device's events into findings, for every trace that is running."""

import dataclasses
import inspect
import os
import threading
import time
import traceback

from npu_sim_tools.findings import Finding, Kind
from torch_npu_sim import _C
from torch_npu_sim.tracing import scalers, sources
from torch_npu_sim.tracing.collector import Listener
from torch_npu_sim.tracing.modules import ModuleTracker

_KINDS = {
    _C.EventKind.OVERFLOW: Kind.OVERFLOW,
    _C.EventKind.SATURATED: Kind.SATURATED,
    _C.EventKind.REFUSED: Kind.REFUSED,
    _C.EventKind.DOWNCAST: Kind.FLOAT64,
    _C.EventKind.OUT_OF_MEMORY: Kind.OUT_OF_MEMORY,
    _C.EventKind.SCALE_UPDATED: Kind.STUCK_GRAD_SCALER,
}


class _Session:
    def __init__(self) -> None:
        self.traces: list[Listener] = []
        self.modules = ModuleTracker(self._end_step)
        self._scaler_found_overflow = False
        self._launches = _C.traced_launches()
        _C.start_tracing(self._on_event, sources.owner_of)

    def close(self) -> None:
        _C.stop_tracing()
        self.modules.close()

    def measure(self) -> None:
        """Hand the peaks since the last call to the running traces."""
        peaks = _C.take_peaks()
        before, self._launches = self._launches, _C.traced_launches()
        if not _C.is_initialized():
            return
        memory = max(map(_C.take_high_water_mark, range(_C.card_count())), default=0)
        by_path = {path: peak for n, peak in peaks.items() if (path := self.modules.path(n))}
        capacity = _C.rules().capacity
        for trace in self.traces:
            trace.peak_memory, trace.capacity = max(trace.peak_memory, memory), capacity
            trace.magnitudes.add(by_path)
            trace.used_device |= self._launches > before

    def _end_step(self) -> None:
        with _lock:
            self.measure()
            for trace in self.traces:
                trace.magnitudes.end_step()
                trace._changed()

    def _on_event(
        self, event: _C.Event, user: "_C.Line", library: "_C.Line", module: int, backward: bool
    ) -> bool:
        """True makes a refused op raise."""
        if event.kind == _C.EventKind.NON_FINITE_GRADIENTS:
            self._scaler_found_overflow = True
            return False
        updates_scale = event.kind == _C.EventKind.SCALE_UPDATED
        stops = event.kind == _C.EventKind.REFUSED and any(t._stop_at_refusal for t in self.traces)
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
            detail=event.message,
            time=time.time(),
            raised=stops or event.kind == _C.EventKind.OUT_OF_MEMORY,
        )
        if finding.kind == Kind.FLOAT64 and _torch_asked_for_cast():
            return False
        with _lock:
            self.measure()
            if updates_scale:
                self._add_scaler_update(finding, backed_off=event.count > 0)
            else:
                self._add(finding, self._scaler_may_catch(finding))
            for trace in self.traces:
                trace._changed()
        return stops

    def _add(self, finding: Finding, scaler_may_catch: bool) -> None:
        for trace in self.traces:
            trace._log.add(finding, scaler_may_catch)

    def _add_scaler_update(self, update: Finding, backed_off: bool) -> None:
        self._scaler_found_overflow = False
        scaler = scalers.updating_scaler()
        failure = scalers.failure_of(scaler, update, backed_off)
        for trace in self.traces:
            trace._log.add_scaler_update(scalers.number_of(scaler), failure)
        if hazard := scalers.flag_hazard(scaler):
            finding = dataclasses.replace(update, kind=Kind.STOCK_GRAD_SCALER, detail=hazard)
            self._add(finding, scaler_may_catch=False)

    def _scaler_may_catch(self, finding: Finding) -> bool:
        """True for overflows of scaled values. A smaller scale cannot cure the others."""
        return finding.kind in (Kind.OVERFLOW, Kind.SATURATED) and (
            finding.backward
            or self._scaler_found_overflow
            or finding.op.startswith("c10d::")
            or _calling_module().startswith((*scalers.MODULES, "torch.nn.utils.clip_grad"))
        )


def _calling_module() -> str:
    """The Python module that called the op, looking through those that only pass calls on."""
    frames = traceback.walk_stack(inspect.currentframe())
    names = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    wrappers = ("torch_npu_sim.", "torch.utils._device")
    return next((name for name in names if not name.startswith(wrappers)), "")


def _torch_asked_for_cast() -> bool:
    # Module.double() is torch's code, but the user's wish.
    caller = _calling_module()
    return caller.startswith("torch.") and caller != "torch.nn.modules.module"


_lock = threading.RLock()
_session: _Session | None = None


def attach(trace: Listener) -> None:
    global _session
    with _lock:
        _session = _session or _Session()
        _session.measure()
        _session.traces.append(trace)


def detach(trace: Listener) -> None:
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
