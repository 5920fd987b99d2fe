"""`npu-sim check`: runs a program under a trace on each chip, and reports."""

import json
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from npu_sim_tools import activation, journal, processes, programs
from npu_sim_tools.chips import Choice
from npu_sim_tools.report import INCOMPLETE, ChipRun, exit_status, html, terminal
from npu_sim_tools.shared_input import InheritedInput, input_for

_SECONDS_BETWEEN_PROGRESS = 10
_POLL_SECONDS = 0.2
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A program may handle these and go on, as when a scheduler asks it for a checkpoint.
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)


class _Signals:
    """Passes signals on to the program, and keeps this process alive so that it can report."""

    def __init__(self) -> None:
        self.interrupted = False
        self._unsent: list[tuple[int, float]] = []
        for number in (*_ENDING_SIGNALS, *_OTHER_SIGNALS):
            # Under nohup the hang-up stays ignored, by the program too.
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
                signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the program too, and a second one would cut its exit short.
        self._unsent.append((number, time.monotonic() + (2 if number == signal.SIGINT else 0)))
        self.interrupted |= number in _ENDING_SIGNALS
        processes.adopt_orphans()

    def forward_to(self, process: "subprocess.Popen[bytes]") -> None:
        while self._unsent and self._unsent[0][1] <= time.monotonic():
            process.send_signal(self._unsent.pop(0)[0])


def _run(
    program: programs.Program,
    environment: dict[str, str],
    choice: Choice,
    signals: _Signals,
    stdin: InheritedInput,
) -> ChipRun:
    chip = choice.chip.name
    terminal.print_note(f"running on {chip}")
    with tempfile.TemporaryDirectory(prefix="npu-sim-", ignore_cleanup_errors=True) as directory:
        settings = {"NPU_SIM_SOC": choice.typed, activation.REPORT_DIR_VARIABLE: directory}
        reader = journal.Reader(directory)
        started = last_progress = time.monotonic()
        with programs.starting(program, environment["PATH"]):
            # It keeps the descriptors that we were given, such as that of a shell's <(...).
            process = stdin.start(program.command, env={**environment, **settings}, close_fds=False)
        while (status := process.poll()) is None:
            stdin.feed(process, _POLL_SECONDS)
            signals.forward_to(process)
            if time.monotonic() - last_progress >= _SECONDS_BETWEEN_PROGRESS:
                terminal.print_progress(chip, time.monotonic() - started, reader.report())
                last_progress = time.monotonic()
        if signals.interrupted or status < 0:
            processes.end_children()
        return ChipRun(chip, status, signals.interrupted, reader.report())


def _write(file: Path, text: str) -> bool:
    try:
        file.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        terminal.print_note(f"cannot write the report to {str(file)!r}: {error.strerror}")
        return False
    return True


def check(
    program: programs.Program,
    environment: dict[str, str],
    chips: list[Choice],
    json_file: Path | None,
    html_file: Path | None,
) -> int:
    signals, stdin = _Signals(), input_for(len(chips))
    runs: list[ChipRun] = []
    for choice in chips:
        runs.append(_run(program, environment, choice, signals, stdin))
        if runs[-1].interrupted:
            break

    status = exit_status(runs)
    if html_file and not _write(html_file, html.render(program.typed, runs)):
        status = INCOMPLETE
    data = {
        "program": program.typed,
        "exit_status": status,
        "runs": [run.to_dict() for run in runs],
    }
    if json_file and not _write(json_file, json.dumps(data, indent=2) + "\n"):
        status = INCOMPLETE
    terminal.print_report(runs)
    return status
