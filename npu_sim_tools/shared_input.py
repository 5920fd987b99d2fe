"""Gives the program the same standard input on each chip."""

import contextlib
import os
import select
import stat
import subprocess
import tempfile
import time
from typing import Any

from npu_sim_tools import processes

_CHUNK = 1 << 16


class InheritedInput:
    """A file is rewound for each run. A terminal, a device or a closed input is left as it is."""

    def __init__(self) -> None:
        self._start: int | None = None
        with contextlib.suppress(OSError):
            self._start = os.lseek(0, 0, os.SEEK_CUR)

    def start(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        return processes.start(command, **options)

    def feed(self, process: "subprocess.Popen[bytes]", seconds: float) -> None:
        """Returns after that long at most."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)


class _ReplayedInput(InheritedInput):
    """Keeps what a pipe has given so far, and reads on only as fast as the program does."""

    def __init__(self) -> None:
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (lasts as long as the process)
        self._sent = 0
        self._ended = False

    def start(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        self._sent = 0
        process = processes.start(command, stdin=subprocess.PIPE, **options)
        assert process.stdin
        os.set_blocking(process.stdin.fileno(), False)
        return process

    def feed(self, process: "subprocess.Popen[bytes]", seconds: float) -> None:
        pipe, deadline = process.stdin, time.monotonic() + seconds
        while pipe and not pipe.closed and (left := deadline - time.monotonic()) > 0:
            if chunk := os.pread(self._copy.fileno(), _CHUNK, self._sent):
                try:
                    if select.select([], [pipe], [], left)[1]:
                        self._sent += os.write(pipe.fileno(), chunk)
                except BrokenPipeError:
                    pipe.close()
            elif self._ended:
                pipe.close()
            elif select.select([0], [], [], left)[0]:
                self._read_more()
        super().feed(process, max(deadline - time.monotonic(), 0))

    def _read_more(self) -> None:
        try:
            chunk = os.read(0, _CHUNK)
        except ConnectionError:
            chunk = b""
        self._ended = not chunk
        self._copy.write(chunk)
        self._copy.flush()


def input_for(runs: int) -> InheritedInput:
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        mode = 0
    read_once = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return _ReplayedInput() if runs > 1 and read_once else InheritedInput()
