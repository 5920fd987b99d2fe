"""`npu-sim check`: runs a program under a trace on each chip, and reports."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from npu_sim_tools import activation
from npu_sim_tools.chips import Choice
from npu_sim_tools.findings import Report
from npu_sim_tools.report import ChipRun, exit_status, html, terminal

_SECONDS_BETWEEN_PROGRESS = 10
_POLL_SECONDS = 0.5


def _read_reports(directory: str) -> Report:
    merged = Report()
    for file in Path(directory).glob("*.json"):
        merged.merge(Report.from_json(file.read_text()))
    return merged


class _Interruptions:
    """Keeps this process alive through Ctrl-C and SIGTERM, so that it can still report."""

    def __init__(self) -> None:
        self.happened = False
        self._unsent: list[tuple[int, float]] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the program too, and a second one would cut its exit short.
        self._unsent.append((number, time.monotonic() + (2 if number == signal.SIGINT else 0)))
        self.happened = True

    def forward_to(self, process: "subprocess.Popen[bytes]") -> None:
        while self._unsent and self._unsent[0][1] <= time.monotonic():
            process.send_signal(self._unsent.pop(0)[0])


def _run(
    command: list[str], environment: dict[str, str], choice: Choice, interruptions: _Interruptions
) -> ChipRun:
    with tempfile.TemporaryDirectory(prefix="npu-sim-", ignore_cleanup_errors=True) as directory:
        settings = {"NPU_SIM_SOC": choice.typed, activation.REPORT_DIR_VARIABLE: directory}
        process = subprocess.Popen(command, env={**environment, **settings})
        started = last_progress = time.monotonic()
        while True:
            try:
                status = process.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                interruptions.forward_to(process)
            else:
                return ChipRun(
                    choice.chip.name, status, interruptions.happened, _read_reports(directory)
                )
            if time.monotonic() - last_progress >= _SECONDS_BETWEEN_PROGRESS:
                last_progress = time.monotonic()
                terminal.print_progress(
                    choice.chip.name, last_progress - started, _read_reports(directory)
                )


def check(
    command: list[str],
    environment: dict[str, str],
    chips: list[Choice],
    json_file: Path | None,
    html_file: Path | None,
) -> int:
    interruptions = _Interruptions()
    runs: list[ChipRun] = []
    for choice in chips:
        if not (runs and interruptions.happened):
            print(f"npu-sim: running on {choice.chip.name}", file=sys.stderr, flush=True)
            runs.append(_run(command, environment, choice, interruptions))

    program = [part for part in command[1:2] if part != "--"] + command[2:]
    if json_file:
        data = {
            "program": program,
            "exit_status": exit_status(runs),
            "runs": [r.to_dict() for r in runs],
        }
        json_file.write_text(json.dumps(data, indent=2) + "\n")
    if html_file:
        html_file.write_text(html.render(program, runs), encoding="utf-8", errors="replace")
    terminal.print_report(runs)
    return exit_status(runs)
