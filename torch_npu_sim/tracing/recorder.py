"""Traces a whole process for `npu-sim check`, keeping its report on disk in case it is killed."""

import atexit
import multiprocessing.util
import os
import time

import torch

from npu_sim_tools import journal
from npu_sim_tools.findings import Report
from torch_npu_sim.tracing import session
from torch_npu_sim.tracing.collector import Listener

_SECONDS_BETWEEN_SAVES = 0.5


class _Recorder(Listener):
    _log: journal.Writer

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._stops = bool(os.environ.get(journal.STOP_AT_REFUSAL_VARIABLE))
        self.reset()

    def reset(self) -> None:
        super().__init__(journal.Writer(self._directory), self._stops)
        self._saved_at = 0.0
        self._finished = False

    def _changed(self) -> None:
        if self.used_device and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._log.save_measurements(self._report([], []))
            self._saved_at = time.monotonic()

    def note_first_use(self) -> None:
        """A process that is killed, as a pool's workers are, never counts its launches."""
        if not self._saved_at:
            self._log.save_measurements(Report(used_device=True))

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            session.detach(self)
            self._log.save_measurements(self._report([], []))


def record_process(directory: str) -> None:
    recorder = _Recorder(directory)
    session.attach(recorder)
    npu = torch.get_device_module("npu")
    initialize = npu._lazy_init

    def initialize_and_note() -> None:
        initialize()
        recorder.note_first_use()

    # Torch calls it before its first tensor on the device.
    vars(npu)["_lazy_init"] = initialize_and_note
    atexit.register(recorder.finish)
    os.register_at_fork(after_in_child=recorder.reset)
    # Forked workers of multiprocessing skip atexit.
    multiprocessing.util.register_after_fork(
        recorder, lambda child: multiprocessing.util.Finalize(None, child.finish, exitpriority=0)
    )
