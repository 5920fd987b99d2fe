"""How each process of a checked program reports: files that are whole whenever it is killed.

Its `.log` gains one line per event, which the reader replays into a ledger. Its `.json` holds the
latest measurements, whose size does not depend on the findings.
"""

import contextlib
import dataclasses
import json
import os
import uuid
from pathlib import Path
from typing import Any

from npu_sim_tools.findings import Finding, FindingKey, Magnitudes, Report
from npu_sim_tools.ledger import FailedStep, Ledger

STOP_AT_REFUSAL_VARIABLE = "NPU_SIM_CHECK_STOPS_AT_REFUSAL"


class Writer:
    def __init__(self, directory: str) -> None:
        self._log = Path(directory, f"{uuid.uuid4().hex}.log")
        self._numbers: dict[FindingKey, int] = {}

    def _append(self, *entry: object) -> None:
        # Opened each time, as a program may close descriptors that it does not know. One that
        # outlives the check has nowhere left to report to.
        with contextlib.suppress(FileNotFoundError), self._log.open("ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def add(self, finding: Finding, scaler_may_catch: bool) -> None:
        """A repeat is written as the number of its first occurrence."""
        if (number := self._numbers.get(finding.key)) is not None:
            self._append("repeat", number, scaler_may_catch)
        else:
            self._append("first", dataclasses.asdict(finding), scaler_may_catch)
            self._numbers[finding.key] = len(self._numbers)

    def add_scaler_update(self, scaler_number: int, failure: FailedStep | None) -> None:
        self._append("update", scaler_number, failure and dataclasses.asdict(failure))
        if failure:
            self._numbers.clear()  # What was caught must not lend its figures to a later finding.

    def save_measurements(self, report: Report) -> None:
        with contextlib.suppress(FileNotFoundError):
            draft = self._log.with_suffix(f".{uuid.uuid4().hex}.draft")
            draft.write_text(json.dumps(report.to_dict()))
            draft.replace(self._log.with_suffix(".json"))


class _Replay:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._offset = 0
        self._firsts: list[Finding] = []

    def catch_up(self, log: Path) -> None:
        with log.open("rb") as file:
            end = os.fstat(file.fileno()).st_size
            file.seek(self._offset)
            while self._offset < end and (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                name, *arguments = json.loads(line)
                getattr(self, f"_{name}")(*arguments)

    def _first(self, finding: dict[str, Any], scaler_may_catch: bool) -> None:
        self._firsts.append(Finding.from_dict(finding))
        self._repeat(-1, scaler_may_catch)

    def _repeat(self, number: int, scaler_may_catch: bool) -> None:
        self.ledger.add(self._firsts[number], scaler_may_catch)

    def _update(self, scaler_number: int, failure: dict[str, Any] | None) -> None:
        step = None
        if failure:
            step = FailedStep(**{**failure, "finding": Finding.from_dict(failure["finding"])})
            self._firsts.clear()
        self.ledger.add_scaler_update(scaler_number, step)


class Reader:
    """Reads each line once, however often it is asked."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._replays: dict[Path, _Replay] = {}

    def report(self) -> Report:
        """Of all the processes so far."""
        reports = []
        for file in self._directory.glob("*.json"):
            data = json.loads(file.read_text())
            measured = {name: data[name] for name in ("peak_memory", "capacity", "used_device")}
            reports.append(Report(magnitudes=Magnitudes(**data["magnitudes"]), **measured))
        for log in self._directory.glob("*.log"):
            replay = self._replays.setdefault(log, _Replay())
            replay.catch_up(log)
            reports.append(Report(replay.ledger.findings, replay.ledger.caught))
        return Report.merged(reports)
