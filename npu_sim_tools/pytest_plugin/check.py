"""`--npu-check`: fails a test for its own findings and those of its fixtures."""

from collections.abc import Generator
from types import ModuleType
from typing import Any

import pytest

from npu_sim_tools.findings import Finding, FindingKey, Kind, describe_departure, first_departure


class FailOnFindings:
    def __init__(self, simulator: ModuleType, stop_at_refusal: bool) -> None:
        self._simulator = simulator
        self._stop_at_refusal = stop_at_refusal
        self._trace: Any = None
        self._reported: dict[FindingKey, int] = {}
        """How many repeats of each of this test's findings an earlier phase has reported."""
        self._of_fixtures: dict[pytest.FixtureDef[object], list[Finding]] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._reported = {}
        with self._simulator.trace(self._stop_at_refusal) as self._trace:
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[object]"
    ) -> Generator[None, object, object]:
        """A wider fixture is set up once, but its findings fail every test that uses it."""
        if fixturedef.scope == "function":
            return (yield)
        with self._simulator.trace(self._stop_at_refusal) as trace:
            value = yield
        self._of_fixtures[fixturedef] = trace.findings
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[object]") -> None:
        self._of_fixtures.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._judge(item, "call"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._judge(item, "teardown"))

    def _judge(self, item: pytest.Item, phase: str) -> Generator[None, object, object]:
        """A test that fails by itself keeps its own error, and shows the findings below it."""
        __tracebackhide__ = True
        failed = True
        try:
            result = yield
            failed = bool(getattr(item, "_excinfo", None))  # Where a TestCase keeps its failures.
        finally:
            findings = self._take_findings(item if phase == "call" else None)
            if findings and failed:
                item.add_report_section(phase, "npu-sim", _describe(findings))
        # If the chip's error was raised and the test still passes, it expected or handled it.
        findings = [each for each in findings if not (each.kind == Kind.REFUSED and each.raised)]
        if findings and not failed:
            pytest.fail(_describe(findings), pytrace=False)
        return result

    def _take_findings(self, user: pytest.Item | None) -> list[Finding]:
        """Those since the last call, and those of the wider fixtures that `user` has asked for."""
        so_far = self._trace.findings
        findings = [each for each in so_far if each.count > self._reported.get(each.key, 0)]
        self._reported = {each.key: each.count for each in so_far}
        # The request also knows the fixtures that the test fetched while it ran.
        names = getattr(getattr(user, "_request", None), "fixturenames", ())
        shared = [f for d, found in self._of_fixtures.items() if d.argname in names for f in found]
        return list({each.key: each for each in shared + findings}.values())


def _describe(findings: list[Finding]) -> str:
    lines = [f"{finding}\n  {finding.remedy}" for finding in findings]
    if departure := first_departure(findings):
        lines.append(describe_departure(departure, departure.location, "--npu-stop-at-refusal"))
    return "\n".join(["npu-sim findings:", *lines])
