"""One trace's findings and measurements."""

from npu_sim_tools import journal
from npu_sim_tools.findings import Finding, Magnitudes, Report, first_departure
from npu_sim_tools.ledger import Ledger


class Listener:
    """What the session keeps up to date: measurements here, and findings in a log."""

    def __init__(self, log: Ledger | journal.Writer, stop_at_refusal: bool) -> None:
        self.peak_memory = 0
        """The most bytes allocated on any one card."""
        self.capacity = 0
        self.magnitudes = Magnitudes()
        self.used_device = False
        """Whether any op ran on the device."""
        self._log = log
        self._stop_at_refusal = stop_at_refusal

    def _report(self, findings: list[Finding], caught: list[Finding]) -> Report:
        measured = self.peak_memory, self.capacity, self.magnitudes, self.used_device
        return Report(findings, caught, *measured)

    def _changed(self) -> None:
        """Called after each event and each step."""


class Trace(Listener):
    """What `torch_npu_sim.trace()` yields. Its measurements are complete once it ends."""

    _log: Ledger

    def __init__(self, stop_at_refusal: bool = False) -> None:
        super().__init__(Ledger(), stop_at_refusal)

    @property
    def findings(self) -> list[Finding]:
        """Everything that fails a check, earliest first, with repeats folded."""
        return self._log.findings

    @property
    def caught(self) -> list[Finding]:
        """Overflows that a GradScaler backed off from, and then recovered."""
        return self._log.caught

    @property
    def left_chip_path(self) -> Finding | None:
        """The first refused op that ran anyway. The chip would have raised an error there."""
        return first_departure(self.findings)

    def report(self) -> Report:
        return self._report(self.findings, self.caught)
