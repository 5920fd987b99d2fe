"""Starts processes that cannot outlive this one, and ends what they leave behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SECONDS_TO_WIND_DOWN = 5
_prctl = ctypes.CDLL(None).prctl


def start(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """The kernel kills the new process if this one dies first, even of SIGKILL."""
    return subprocess.Popen(
        command, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)), **options
    )


def ending(status: int) -> str:
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes this process's child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _children() -> set[int]:
    found = set()
    for file in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int((file / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(file.name))
    return found


def end_children() -> None:
    """Asks each once, and kills those that stay."""
    deadline = time.monotonic() + _SECONDS_TO_WIND_DOWN
    asked: set[int] = set()
    while children := _children():
        late = time.monotonic() > deadline
        for child in children:
            if not os.waitpid(child, os.WNOHANG)[0] and (late or child not in asked):
                os.kill(child, signal.SIGKILL if late else signal.SIGTERM)
        asked |= children
        time.sleep(0.05)
