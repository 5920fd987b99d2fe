"""One chip's process under `--npu-soc A,B`. It shows its progress, and forwards its reports."""

import contextlib
import io
import json
import os
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import pytest

from npu_sim_tools.chips import Choice

LAST_FAILED = "cache/lastfailed"


class Assignment(NamedTuple):
    chip_index: int
    pipe: int
    only_known_failures: bool
    failures_left: int

    @classmethod
    def parse(cls, text: str) -> "Assignment":
        return cls(*json.loads(text))


def _chips_in_id(argument: str, choices: list[Choice]) -> list[Choice]:
    test = argument.partition("::")[2]
    return [each for each in choices if re.search(rf"[-\[]{re.escape(each.chip.name)}[-\]]", test)]


def arguments_for(choice: Choice, choices: list[Choice], arguments: list[str]) -> list[str]:
    """The paths and ids, without the ids of other chips' tests."""
    return [each for each in arguments if choice in (_chips_in_id(each, choices) or choices)]


@contextlib.contextmanager
def muted(config: pytest.Config) -> Iterator[None]:
    """The terminal reporter goes on counting, but writes nothing."""
    with pytest.MonkeyPatch.context() as patch:
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            patch.setattr(reporter._tw, "_file", io.StringIO())
        yield


def _plain(value: Any) -> Any:
    """Only built-in types, since tests and plugins may hang any object on a report."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, bytes) else f"{value}"


class Child:
    def __init__(self, assignment: Assignment, choices: list[Choice]) -> None:
        self._assignment = assignment
        self._choices = choices

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        choice = self._choices[self._assignment.chip_index]
        config.args = arguments_for(choice, self._choices, config.args)
        config.option.lf = self._assignment.only_known_failures
        config.option.maxfail = self._assignment.failures_left
        config.option.cacheclear = False
        self._config = config
        if not hasattr(config, "workerinput"):  # xdist's workers report to this process's own.
            config.pluginmanager.register(_Forwarder(config, self._assignment.pipe))

    def pytest_collectreport(self) -> None:
        # With another chip's name among a test's own parameters, its id may be either chip's.
        if any(len(_chips_in_id(each, self._choices)) > 1 for each in self._config.args):
            self._config.pluginmanager.get_plugin("session")._notfound.clear()  # type: ignore[union-attr]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        # Left alone, --lf would run everything here when only another chip has failures.
        if self._assignment.only_known_failures:
            known = set(map(str, config.pluginmanager.get_plugin("lfplugin").lastfailed))  # type: ignore[union-attr]
            if not any(item.nodeid in known for item in items):
                config.hook.pytest_deselected(items=items[:])
                items.clear()


class _Forwarder:
    """Each message is the name of a method of the parent's `_Receiver`, and its arguments."""

    def __init__(self, config: pytest.Config, pipe: int) -> None:
        os.set_inheritable(pipe, False)
        self._config = config
        self._pipe = Connection(pipe, readable=False)
        self._interruption = ""

    def _send(self, *message: object) -> None:
        self._pipe.send(_plain(message))

    def _serialized(self, report: pytest.TestReport | pytest.CollectReport) -> dict[str, Any]:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        return {key: value for key, value in data.items() if key != "node"}  # xdist's worker.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        with muted(self._config):
            yield

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._send("collection_report", self._serialized(report))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._send("deselected", [item.nodeid for item in items])

    def pytest_runtest_logstart(self, nodeid: str, location: object) -> None:
        self._send("test_started", nodeid, location)

    @pytest.hookimpl(trylast=True)  # Showing a report fails it, if one of its subtests failed.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._send("test_report", self._serialized(report))

    def pytest_runtest_logfinish(self, nodeid: str, location: object) -> None:
        self._send("test_finished", nodeid, location)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        warning = warning_message
        if when != "config":  # The parent has those already.
            parts = warning.category.__name__, warning.message, warning.filename, warning.lineno
            self._send("warning", *parts, when, nodeid)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = excinfo.exconly(tryshort=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and reporter._tw.width_of_current_line:
            reporter._tw.line()
        with muted(self._config):
            yield
        self._send("session_finished", session.testscollected, self._interruption)
