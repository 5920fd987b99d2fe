"""Traces a whole process for `npu-sim check`, keeping a report on disk in case it is killed."""

import atexit
import contextlib
import multiprocessing.util
import os
import time
import uuid
from pathlib import Path

from torch_npu_sim.tracing import session
from torch_npu_sim.tracing.collector import Trace

_SECONDS_BETWEEN_SAVES = 0.5


class _Recorder(Trace):
    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._reset()

    def _reset(self) -> None:
        super().__init__()
        self._path = self._directory / f"{uuid.uuid4().hex}.json"
        self._saved_at = 0.0
        self._saved_sizes = (0, 0, 0)
        self._finished = False

    def _sizes(self) -> tuple[int, int, int]:
        return len(self._findings), len(self._caught), len(self._awaiting_scaler)

    def _changed(self) -> None:
        due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        if due or self._sizes() != self._saved_sizes:
            self._save()

    def _save(self) -> None:
        # A process that outlives the check has nowhere left to report to.
        with contextlib.suppress(FileNotFoundError):
            draft = self._path.with_suffix(".draft")
            draft.write_text(self.report().to_json())
            draft.replace(self._path)
        self._saved_at, self._saved_sizes = time.monotonic(), self._sizes()

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            session.detach(self)
            self._save()


def record_process(directory: str) -> None:
    recorder = _Recorder(directory)
    session.attach(recorder)
    atexit.register(recorder.finish)
    os.register_at_fork(after_in_child=recorder._reset)
    # Forked workers of multiprocessing skip atexit.
    multiprocessing.util.register_after_fork(
        recorder, lambda child: multiprocessing.util.Finalize(None, child.finish, exitpriority=0)
    )
