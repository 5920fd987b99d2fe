"""`--npu-soc A,B`: runs pytest once per chip, and reports on all the runs as one.

Only a fresh process keeps one chip's fixtures, skip conditions and cached state from the next.
"""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from multiprocessing import Pipe
from types import SimpleNamespace
from typing import Any

import pytest

from npu_sim_tools import processes
from npu_sim_tools.chips import Choice
from npu_sim_tools.pytest_plugin.child import LAST_FAILED, Assignment, arguments_for, muted

_POLL_SECONDS = 0.5
_SECONDS_TO_WIND_DOWN = 10


class _Receiver:
    """Replays one child's messages to this process's plugins, such as the one for --junitxml."""

    def __init__(self, session: pytest.Session, chip: str) -> None:
        self._session, self._chip = session, chip
        self._hook = session.config.hook
        self._reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        self._running: dict[str, Any] = {}
        self.broken_collectors: list[str] = []
        self.finished = False
        self.interruption = ""

    def _report(self, data: dict[str, Any]) -> Any:
        return self._hook.pytest_report_from_serializable(config=self._session.config, data=data)

    def collection_report(self, data: dict[str, Any]) -> None:
        report = self._report(data)
        if report.failed:
            report.longrepr = f"On {self._chip}:\n{report.longrepr}"
            self.broken_collectors.append(report.nodeid)
        self._hook.pytest_collectreport(report=report)

    def deselected(self, nodeids: list[str]) -> None:
        if self._reporter and nodeids:
            self._reporter.pytest_deselected([SimpleNamespace(nodeid=each) for each in nodeids])
            self._reporter._numcollected += len(nodeids)

    def test_started(self, nodeid: str, location: object) -> None:
        self._running[nodeid] = location
        self._hook.pytest_runtest_logstart(nodeid=nodeid, location=location)

    def test_report(self, data: dict[str, Any]) -> None:
        self._hook.pytest_runtest_logreport(report=self._report(data))

    def test_finished(self, nodeid: str, location: object) -> None:
        self._running.pop(nodeid, None)
        self._hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)

    def warning(
        self, category: str, text: str, file: str, line: int, when: str, nodeid: str
    ) -> None:
        message = warnings.WarningMessage(text, type(category, (Warning,), {}), file, line)
        self._hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": when, "nodeid": nodeid, "location": None}
        )

    def session_finished(self, selected: int, interruption: str) -> None:
        self.finished, self.interruption = True, interruption
        self._session.testscollected += selected
        if self._reporter:
            self._reporter._numcollected += selected

    def died(self, status: int) -> None:
        text = f"pytest {processes.ending(status)} on {self._chip}, before its run was complete"
        for nodeid, location in self._running.items():
            report = pytest.TestReport(nodeid, location, {}, "failed", text, "call")
            self._hook.pytest_runtest_logreport(report=report)
        if not self._running:
            self._hook.pytest_collectreport(
                report=pytest.CollectReport(self._chip, "failed", text, [])
            )


class Parent:
    def __init__(self, config: pytest.Config, choices: list[Choice]) -> None:
        self._config, self._choices = config, choices
        # Taken now, before a conftest can change them to suit one chip.
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._statuses: list[int] = []
        self._receivers: dict[str, _Receiver] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if any(config.getoption(f"stepwise{end}", False) for end in ("", "_skip", "_reset")):
            raise pytest.UsageError("--stepwise follows one run: give --npu-soc a single chip")
        config.option.dist = "no"  # Each child starts xdist's workers for itself.

    def pytest_report_header(self) -> str:
        return f"npu-sim: {', '.join(choice.chip.name for choice in self._choices)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        for name in ("lfplugin", "nfplugin"):  # The children keep the cache.
            self._config.pluginmanager.set_blocked(name)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        reruns = self._config.getoption("lf", False)
        if reruns and self._last_failed():
            self._run_chips(session, only_known_failures=True)
        if set(self._statuses) <= {pytest.ExitCode.NO_TESTS_COLLECTED} and not (
            reruns and self._config.getoption("last_failed_no_failures") == "none"
        ):
            self._run_chips(session, only_known_failures=False)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        errors = set(self._statuses) - {pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED}
        if errors:
            session.exitstatus = max(errors)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for chip, receiver in self._receivers.items():
            if receiver.interruption:
                terminalreporter.write_sep("!", f"{chip}: {receiver.interruption}", red=True)

    def _last_failed(self) -> dict[str, bool]:
        cache = getattr(self._config, "cache", None)
        return dict(cache.get(LAST_FAILED, {})) if cache else {}

    def _remember_failed(self, collectors: list[str]) -> None:
        """A file's id names no chip, so a chip that can import it takes it out of the cache."""
        if collectors and hasattr(self._config, "cache"):
            self._config.cache.set(
                LAST_FAILED, self._last_failed() | dict.fromkeys(collectors, True)
            )

    def _run_chips(self, session: pytest.Session, only_known_failures: bool) -> None:
        broken_before = [nodeid for nodeid in self._last_failed() if "::" not in nodeid]
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            reporter.stats.pop("deselected", None)  # By an earlier pass, which found nothing.
            reporter._numcollected = 0
            reporter._show_progress_info = False  # The children show their own.
        limit = self._config.getoption("maxfail")
        for index, choice in enumerate(self._choices):
            if session.shouldfail or not arguments_for(choice, self._choices, self._config.args):
                continue
            if reporter and reporter.verbosity >= 0:
                print(f"\nnpu-sim: running on {choice.chip.name}", flush=True)
            self._remember_failed(broken_before)
            receiver = self._receivers[choice.chip.name] = _Receiver(session, choice.chip.name)
            failures_left = limit - session.testsfailed if limit else 0
            with muted(self._config):
                self._run(Assignment(index, -1, only_known_failures, failures_left), receiver)
        self._remember_failed([c for r in self._receivers.values() for c in r.broken_collectors])

    def _run(self, assignment: Assignment, receiver: _Receiver) -> None:
        reader, writer = Pipe(duplex=False)
        self._restore_streams()
        with reader, writer:
            process = processes.start(
                self._command(assignment._replace(pipe=writer.fileno())),
                cwd=self._config.invocation_params.dir,
                env=self._environment,
                pass_fds=[writer.fileno()],
            )
            writer.close()
            try:
                with contextlib.suppress(EOFError):
                    # A process that a test forked may hold the pipe open after the child has gone.
                    while process.poll() is None or reader.poll():
                        if reader.poll(_POLL_SECONDS):
                            name, *arguments = reader.recv()
                            getattr(receiver, name)(*arguments)
                status = process.wait()
            except KeyboardInterrupt:
                # A terminal sends Ctrl-C to the child too, which then tears its fixtures down.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_WIND_DOWN)
                raise
            finally:
                process.kill()
        if not receiver.finished or status < 0:
            receiver.died(status)
            status = max(status, pytest.ExitCode.TESTS_FAILED)
        self._statuses.append(status)

    def _restore_streams(self) -> None:
        """Pytest has put /dev/null in place of standard input, which a child's --pdb needs."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.resume_global_capture()
            capture.suspend_global_capture(in_=True)
        sys.stdout.flush()

    def _command(self, assignment: Assignment) -> list[str]:
        arguments = list(map(str, self._config.invocation_params.args))
        added = [f"--npu-assignment={json.dumps(assignment)}"]
        if self._config.getoption("cov_source", None):
            added += ["--cov-append", "--cov-fail-under=0"]  # pytest-cov judges the sum, here.
        end = arguments.index("--") if "--" in arguments else len(arguments)
        arguments[end:end] = added
        main = f"import sys; sys.path[:] = {self._path!r}; import pytest; sys.exit(pytest.main())"
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [sys.executable, *flags, "-c", main, *arguments]
