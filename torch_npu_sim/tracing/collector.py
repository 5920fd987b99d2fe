"""One trace's findings and measurements."""

import copy

from npu_sim_tools.findings import Finding, FindingKey, Magnitudes, Report, fold


class Trace:
    """What `torch_npu_sim.trace()` yields. Memory and magnitudes are complete once it ends."""

    def __init__(self) -> None:
        self.peak_memory = 0
        """The most bytes allocated on any one card."""
        self.capacity = 0
        self.magnitudes = Magnitudes()
        self._findings: dict[FindingKey, Finding] = {}
        self._caught: dict[FindingKey, Finding] = {}
        self._awaiting_scaler: dict[FindingKey, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """Everything that fails a check, earliest first, with repeats folded."""
        return fold([*self._findings.values(), *self._awaiting_scaler.values()])

    @property
    def caught(self) -> list[Finding]:
        """Overflows that a GradScaler noticed and backed off from."""
        return fold(self._caught.values())

    def report(self) -> Report:
        return Report(self.findings, self.caught, self.peak_memory, self.capacity, self.magnitudes)

    def _add(self, finding: Finding, scaler_may_catch: bool) -> None:
        _merge(self._awaiting_scaler if scaler_may_catch else self._findings, finding)

    def _scale_updated(self, backed_off: bool) -> None:
        awaiting, self._awaiting_scaler = self._awaiting_scaler, {}
        for finding in awaiting.values():
            _merge(self._caught if backed_off else self._findings, finding)

    def _changed(self) -> None:
        """Called after each event and each step."""


def _merge(findings: dict[FindingKey, Finding], finding: Finding) -> None:
    if earlier := findings.get(finding.key):
        earlier.count += finding.count
    else:
        findings[finding.key] = copy.copy(finding)
