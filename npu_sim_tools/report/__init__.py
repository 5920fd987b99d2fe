"""What the terminal and web reports have in common."""

import collections
import dataclasses
import os
import re
from typing import Any

from npu_sim_tools import processes
from npu_sim_tools.findings import Kind, Location, Report, describe_departure, first_departure

INCOMPLETE = 2
"""The exit status of a check that could not be carried out in full."""
_IDLE = "ran no op on the device"


@dataclasses.dataclass
class ChipRun:
    chip: str
    program_status: int
    interrupted: bool
    report: Report

    @property
    def failure(self) -> str | None:
        """Why the run is incomplete, if it is."""
        if self.interrupted:
            return "was interrupted"
        if self.program_status:
            return processes.ending(self.program_status)
        return None if self.report.used_device or self.report.findings else _IDLE

    @property
    def verdict(self) -> str:
        if self.failure == _IDLE:
            return "nothing was checked, because no op ran on the device"
        count = len(self.report.findings)
        text = f"{count or 'no'} finding{'s' * (count != 1)}"
        return f"{text} before the program {self.failure}" if self.failure else text

    @property
    def caution(self) -> str | None:
        """What the reader must know before the findings."""
        if self.failure == _IDLE:
            return 'Make sure that the program moves its model and data to the device "npu".'
        if finding := first_departure(self.report.findings):
            place = finding.location and short(finding.location)
            return describe_departure(finding, place, "--stop-at-refusal")
        return None

    @property
    def memory(self) -> str:
        peak, capacity = self.report.peak_memory, self.report.capacity
        if not peak:
            return "nothing was allocated on the device"
        return f"{_size(peak)} of {_size(capacity)} ({peak / capacity:.1%})"

    def to_dict(self) -> dict[str, Any]:
        status = {"program_status": self.program_status, "interrupted": self.interrupted}
        return {"chip": self.chip, **status, **self.report.to_dict()}


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def exit_status(runs: list[ChipRun]) -> int:
    if any(run.failure for run in runs):
        return INCOMPLETE
    return int(any(run.report.findings for run in runs))


def overview(runs: list[ChipRun]) -> list[list[str]]:
    """A table of findings by chip, with its headings as the first row."""
    counts = [collections.Counter(f.kind for f in run.report.findings) for run in runs]
    return [
        ["", *(run.chip for run in runs)],
        *([kind.value, *(str(count[kind]) for count in counts)] for kind in Kind),
        ["caught by a scaler", *(str(len(run.report.caught)) for run in runs)],
        ["program", *(run.failure or "finished" for run in runs)],
    ]


def short(location: Location) -> str:
    """file:line, relative to the packages folder or the working directory."""
    text = re.sub(r"^.*/(site|dist)-packages/", "", str(location))
    return text.removeprefix(os.getcwd() + os.sep)
