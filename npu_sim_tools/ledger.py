"""Sorts findings into those that fail a check and overflows that a GradScaler caught."""

import copy
import dataclasses
from collections.abc import Iterable

from npu_sim_tools.findings import Finding, FindingKey, fold

_Findings = dict[FindingKey, Finding]


@dataclasses.dataclass
class FailedStep:
    """One that the scaler skipped, or took at a scale too small to leave any gradient."""

    finding: Finding
    """Stands for the scaler, should it never recover."""
    tolerated: int
    """How many steps in a row a healthy scaler may skip after growing."""
    scale: float


@dataclasses.dataclass
class _Scaler:
    has_succeeded: bool = False
    failures: int = 0
    """Since its last success, as are the overflows."""
    last_failure: FailedStep | None = None
    overflows: _Findings = dataclasses.field(default_factory=dict)
    unnoticed: _Findings = dataclasses.field(default_factory=dict)
    """Overflows before its last update, a success. Another scaler may yet back off from them."""

    def stuck(self) -> Finding | None:
        step = self.last_failure
        if step is None or (self.has_succeeded and self.failures <= step.tolerated):
            return None
        steps = f"{'the last ' * self.has_succeeded}{self.failures}"
        detail = f"no step of {steps} succeeded, and the scale fell to {step.scale:.6g}"
        return dataclasses.replace(step.finding, detail=f"the scaler never recovered: {detail}")


class Ledger:
    def __init__(self) -> None:
        self._findings: _Findings = {}
        self._caught: _Findings = {}
        self._awaiting_scaler: _Findings = {}
        self._scalers: dict[int, _Scaler] = {}

    @property
    def findings(self) -> list[Finding]:
        """Everything that fails a check, earliest first, with repeats folded."""
        findings = [*self._findings.values(), *self._awaiting_scaler.values()]
        for scaler in self._scalers.values():
            findings += scaler.unnoticed.values()
            if stuck := scaler.stuck():
                findings += [*scaler.overflows.values(), stuck]
        return fold(findings)

    @property
    def caught(self) -> list[Finding]:
        """Overflows that a GradScaler recovered from, or met in an ordinary last back-off."""
        healthy = [scaler for scaler in self._scalers.values() if not scaler.stuck()]
        return fold([*self._caught.values(), *(f for s in healthy for f in s.overflows.values())])

    def add(self, finding: Finding, scaler_may_catch: bool) -> None:
        _merge(self._awaiting_scaler if scaler_may_catch else self._findings, [finding])

    def add_scaler_update(self, scaler_number: int, failure: FailedStep | None) -> None:
        scaler = self._scalers.setdefault(scaler_number, _Scaler())
        _move(scaler.unnoticed, self._findings)
        if failure is None:
            _move(self._awaiting_scaler, scaler.unnoticed)
            _move(scaler.overflows, self._caught)
            scaler.has_succeeded, scaler.failures, scaler.last_failure = True, 0, None
            return
        if not any(finding.backward for finding in self._awaiting_scaler.values()):
            # Its backward pass came before another scaler's update.
            for other in self._scalers.values():
                _move(other.unnoticed, scaler.overflows)
        _move(self._awaiting_scaler, scaler.overflows)
        scaler.failures += 1
        scaler.last_failure = failure


def _merge(target: _Findings, findings: Iterable[Finding]) -> None:
    for finding in findings:
        if earlier := target.get(finding.key):
            earlier.count += finding.count
        else:
            target[finding.key] = copy.copy(finding)


def _move(source: _Findings, target: _Findings) -> None:
    _merge(target, source.values())
    source.clear()
