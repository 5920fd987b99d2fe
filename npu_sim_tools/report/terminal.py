"""The report for a terminal; plain text when piped."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from npu_sim_tools.findings import Finding, Location, Report
from npu_sim_tools.report import ChipRun, overview, short

_MAX_CAUGHT = 5


def _text(content: str, style: str = "") -> Text:
    """The user's text, kept from acting as markup or as terminal commands."""
    printable = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], content)
    return Text(printable, style)


def _line(label: str, location: Location) -> Text:
    return Text.assemble(
        f"   {label} ", _text(short(location), "cyan"), "  ", _text(location.source)
    )


def _print_finding(console: Console, number: int, finding: Finding, colour: str) -> None:
    repeats = f" ({finding.count} times)" if finding.count > 1 else ""
    console.print(
        Text.assemble(
            f"{number}. ", (finding.kind.value, colour), repeats, ": ", _text(finding.summary)
        )
    )
    if finding.location:
        console.print(_line("at     ", finding.location))
    if finding.library:
        console.print(_line("library", finding.library))
    if finding.module:
        console.print(_text(f"   module  {finding.module}"))


def _print_run(console: Console, run: ChipRun) -> None:
    colour = "bold red" if run.report.findings or run.failure else "bold green"
    console.print(Text.assemble("\n", (f"{run.chip}: {run.verdict}", colour)))
    if run.caution:
        console.print(_text(run.caution, "yellow"))
    advised = set()
    for number, finding in enumerate(run.report.findings, 1):
        _print_finding(console, number, finding, "red")
        if finding.kind not in advised:
            advised.add(finding.kind)
            console.print(Text(f"   remedy  {finding.remedy}", "yellow"))
    if caught := run.report.caught:
        console.print(Text("Caught by a GradScaler, which backed off (not failures):", "bold"))
        for number, finding in enumerate(caught[:_MAX_CAUGHT], 1):
            _print_finding(console, number, finding, "blue")
        if len(caught) > _MAX_CAUGHT:
            console.print(f"... and {len(caught) - _MAX_CAUGHT} more, which --json and --html list")
    console.print(Text(f"Peak memory: {run.memory}"))


@contextlib.contextmanager
def _console(stream: TextIO | None) -> Iterator[Console]:
    """A terminal that has hung up, or a reader that has left, must not change the exit status."""
    text, is_terminal = io.StringIO(), bool(stream and stream.isatty())
    console = Console(
        file=text,
        force_terminal=is_terminal or None,
        soft_wrap=True,
        highlight=False,
        width=None if is_terminal else 10_000,
    )
    yield console
    if stream:
        stream.reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]
        try:
            print(text.getvalue(), end="", file=stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_report(runs: list[ChipRun]) -> None:
    with _console(sys.stdout) as console:
        if len(runs) > 1:
            headings, *rows = overview(runs)
            table = Table(*headings, box=box.SIMPLE_HEAD if console.is_terminal else None)
            for row in rows:
                table.add_row(*row)
            console.print(Padding(table, (1, 0, 0, 0), expand=False))
        for run in runs:
            _print_run(console, run)


def print_note(text: str, style: str = "") -> None:
    with _console(sys.stderr) as console:
        console.print(_text(f"npu-sim: {text}", style))


def print_progress(chip: str, seconds: float, report: Report) -> None:
    """A line, not a live display, since the program shares the terminal."""
    progress = f"{chip}, {seconds:.0f} s, step {report.magnitudes.steps}"
    print_note(f"{progress}, findings so far: {len(report.findings)}", "dim")
