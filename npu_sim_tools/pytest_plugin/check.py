"""`--npu-check`: fails a test for its own findings and those of its fixtures."""

import collections
import contextlib
import unittest
from collections.abc import Generator
from types import ModuleType
from typing import Any

import pytest

from npu_sim_tools.findings import Finding, FindingKey, describe_departure, first_departure


class FailOnFindings:
    def __init__(self, simulator: ModuleType, stop_at_refusal: bool) -> None:
        self._simulator = simulator
        self._stop_at_refusal = stop_at_refusal
        self._trace: Any = None
        self._settled: collections.Counter[FindingKey] = collections.Counter()
        """How many repeats of each of this test's findings were reported already, or expected."""
        self._of_fixtures: dict[str, list[Finding]] = {}

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        patch = pytest.MonkeyPatch()
        session.config.add_cleanup(patch.undo)
        for raises in (pytest.raises, unittest.TestCase().assertRaises):
            self._let_chip_raise_within(type(raises(RuntimeError)), patch)

    def _let_chip_raise_within(self, block_type: Any, patch: pytest.MonkeyPatch) -> None:
        """A block that expects an error gets the chip's, which is then no finding."""
        enter, leave = block_type.__enter__, block_type.__exit__

        def enter_traced(block: Any) -> Any:
            result = enter(block)
            block._npu_sim_stack = stack = contextlib.ExitStack()
            inner = stack.enter_context(self._simulator.trace(stop_at_refusal=True))
            stack.callback(
                lambda: self._settled.update({f.key: f.count for f in inner.findings if f.raised})
            )
            return result

        def leave_traced(block: Any, *error: object) -> Any:
            __tracebackhide__ = True
            vars(block).pop("_npu_sim_stack").close()
            return leave(block, *error)

        patch.setattr(block_type, "__enter__", enter_traced)
        patch.setattr(block_type, "__exit__", leave_traced)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        expects_error = any("raises" in marker.kwargs for marker in item.iter_markers("xfail"))
        self._settled.clear()
        with self._simulator.trace(self._stop_at_refusal or expects_error) as self._trace:
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """A wider fixture is set up once, but its findings fail every test that uses it."""
        if fixturedef.scope == "function" or self._trace is None:
            return (yield)
        expected_before = self._settled.copy()
        with self._simulator.trace() as trace:
            value = yield
        expected = self._settled - expected_before
        self._of_fixtures[fixturedef.argname] = _beyond(trace.findings, expected)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._of_fixtures.pop(fixturedef.argname, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._judge(item, "call"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._judge(item, "teardown"))

    def _judge(self, item: pytest.Item, phase: str) -> Generator[None, object, object]:
        __tracebackhide__ = True
        failed = True
        try:
            result = yield
            failed = bool(getattr(item, "_excinfo", None))  # Where a TestCase keeps its failures.
        finally:
            message = self._take_message(item, phase)
            if message and failed:
                item.add_report_section(phase, "npu-sim", message)
        if message and not failed:
            pytest.fail(message, pytrace=False)
        return result

    def _take_message(self, item: pytest.Item, phase: str) -> str | None:
        so_far = self._trace.findings
        request = getattr(item, "_request", None) if phase == "call" else None
        shared = [
            finding
            for name in (request.fixturenames if request else ())
            for finding in self._of_fixtures.get(name, ())
        ]
        findings = list({f.key: f for f in shared + _beyond(so_far, self._settled)}.values())
        self._settled |= collections.Counter({finding.key: finding.count for finding in so_far})
        lines = [f"{finding}\n  {finding.remedy}" for finding in findings]
        if departure := first_departure(findings):
            lines.append(describe_departure(departure, departure.location, "--npu-stop-at-refusal"))
        return "\n".join(["npu-sim findings:", *lines]) if findings else None


def _beyond(findings: list[Finding], counts: collections.Counter[FindingKey]) -> list[Finding]:
    return [finding for finding in findings if finding.count > counts[finding.key]]
