"""What a trace finds, and its JSON form."""

import dataclasses
import enum
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

FP16_MAX = 65504.0

FindingKey = tuple[Hashable, ...]


class Kind(str, enum.Enum):
    OVERFLOW = "overflow"
    SATURATED = "saturated"
    REFUSED = "refused"
    FLOAT64 = "float64"
    STOCK_GRAD_SCALER = "stock_grad_scaler"
    OUT_OF_MEMORY = "out_of_memory"
    STUCK_GRAD_SCALER = "stuck_grad_scaler"


_REMEDIES = {
    Kind.OVERFLOW: "Run this op in a wider dtype, or keep its inputs small and within its domain.",
    Kind.SATURATED: "Remove the Inf or NaN where it enters; this chip makes it an ordinary number.",
    Kind.REFUSED: "Give the op a dtype, rank and layout that the chip takes, or run it on the CPU.",
    Kind.FLOAT64: "Use float32 here, or move the tensor to the CPU before casting it.",
    Kind.STOCK_GRAD_SCALER: "Use torch.npu.amp.GradScaler, which shares the overflow flag.",
    Kind.OUT_OF_MEMORY: "Use a smaller batch, activation checkpointing, or a larger card.",
    Kind.STUCK_GRAD_SCALER: "Remove the Inf or NaN from the gradients. If the scale was only still "
    "too high, run more steps or lower init_scale. On a chip that saturates, use "
    "torch.npu.amp.GradScaler, which ignores the forward pass.",
}


@dataclasses.dataclass(frozen=True)
class Location:
    file: str
    line: int
    source: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclasses.dataclass
class Finding:
    """Something that goes wrong on a chip. The figures are those of its first occurrence."""

    kind: Kind
    chip: str
    op: str
    location: Location | None
    """The user's line. For a backward op, that of its forward op."""
    library: Location | None
    """The library's line, if the user's led into one."""
    module: str | None
    backward: bool
    dtype: str | None
    shape: tuple[int, ...]
    elements: int
    """How many elements were Inf or NaN."""
    input_range: tuple[float, float] | None
    """Of the finite floating-point inputs."""
    saturated: bool
    detail: str
    time: float
    count: int = 1
    raised: bool = False
    """Whether the program got the chip's error."""

    @property
    def key(self) -> FindingKey:
        """Equal for repeats."""
        where = (self.location, self.library, self.module, self.backward)
        return (self.kind, self.chip, self.op, self.dtype, self.raised, *where)

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind]

    @property
    def summary(self) -> str:
        op = f"{self.op} (backward)" if self.backward else self.op
        tensor = f"{self.dtype}{list(self.shape)}"
        if self.kind == Kind.FLOAT64:
            return f"a cast of {tensor} to float64 gave float32"
        if self.kind not in (Kind.OVERFLOW, Kind.SATURATED):
            return f"{op}: {self.detail}"
        verb = "made" if self.kind == Kind.OVERFLOW else "was given"
        text = f"{op} {verb} Inf or NaN in {self.elements} element{'s' * (self.elements != 1)}"
        text += f" of {tensor}"
        if self.input_range:
            text += ", from inputs in [{:.6g}, {:.6g}]".format(*self.input_range)
        return text + ("; the chip saturated them silently" if self.saturated else "")

    def __str__(self) -> str:
        return f"{self.location or 'unknown line'}: {self.kind.value}: {self.summary}"

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "summary": self.summary, "remedy": self.remedy}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        fields = {field.name: data[field.name] for field in dataclasses.fields(cls)}
        for name in ("location", "library"):
            fields[name] = fields[name] and Location(**fields[name])
        fields["input_range"] = fields["input_range"] and tuple(fields["input_range"])
        return cls(**{**fields, "kind": Kind(data["kind"]), "shape": tuple(data["shape"])})


def fold(findings: Iterable[Finding]) -> list[Finding]:
    """One finding per set of repeats, earliest first."""
    folded: dict[FindingKey, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.time):
        folded.setdefault(finding.key, dataclasses.replace(finding, count=0)).count += finding.count
    return list(folded.values())


def first_departure(findings: Iterable[Finding]) -> Finding | None:
    """Where the run left the chip's path: the first refused op that ran instead of raising."""
    ran = (finding for finding in findings if finding.kind == Kind.REFUSED and not finding.raised)
    return min(ran, key=lambda finding: finding.time, default=None)


def describe_departure(finding: Finding, place: object, option: str) -> str:
    return (
        f"The run left the chip's path at {place or 'an unknown line'}: the chip raises an error "
        f"for {finding.op} there, but here it ran. What follows may not happen on the chip. "
        f"Pass {option} to raise as the chip does."
    )


@dataclasses.dataclass
class Magnitudes:
    """Each module's largest finite result over the run, with 0 where it has none.

    Points cover more steps as the run grows, so that memory stays flat.
    """

    MAX_POINTS = 256

    steps: int = 1
    steps_per_point: int = 1
    by_module: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add(self, peaks: dict[str, float]) -> None:
        point = (self.steps - 1) // self.steps_per_point
        for module, peak in peaks.items():
            series = self.by_module.setdefault(module, [])
            if len(series) <= point:
                series += [0.0] * (point + 1 - len(series))
            if peak > series[point]:
                series[point] = peak

    def end_step(self) -> None:
        self.steps += 1
        if self.steps > self.MAX_POINTS * self.steps_per_point:
            self._halve()

    def merge(self, other: "Magnitudes") -> None:
        other = dataclasses.replace(other)
        while self.steps_per_point != other.steps_per_point:
            min(self, other, key=lambda each: each.steps_per_point)._halve()
        self.steps = max(self.steps, other.steps)
        for module, series in other.by_module.items():
            pairs = itertools.zip_longest(self.by_module.get(module, []), series, fillvalue=0.0)
            self.by_module[module] = list(map(max, pairs))

    def _halve(self) -> None:
        self.steps_per_point *= 2
        self.by_module = {
            module: [max(series[i : i + 2]) for i in range(0, len(series), 2)]
            for module, series in self.by_module.items()
        }


@dataclasses.dataclass
class Report:
    """All that was traced in one process, or in all the processes of a run."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    caught: list[Finding] = dataclasses.field(default_factory=list)
    peak_memory: int = 0
    capacity: int = 0
    magnitudes: Magnitudes = dataclasses.field(default_factory=Magnitudes)
    used_device: bool = False

    @classmethod
    def merged(cls, reports: list["Report"]) -> "Report":
        magnitudes = Magnitudes()
        for report in reports:
            magnitudes.merge(report.magnitudes)
        return cls(
            fold(finding for report in reports for finding in report.findings),
            fold(finding for report in reports for finding in report.caught),
            max((report.peak_memory for report in reports), default=0),
            max((report.capacity for report in reports), default=0),
            magnitudes,
            any(report.used_device for report in reports),
        )

    def to_dict(self) -> dict[str, Any]:
        departure = first_departure(self.findings)
        return {
            "findings": [finding.to_dict() for finding in self.findings],
            "caught": [finding.to_dict() for finding in self.caught],
            "peak_memory": self.peak_memory,
            "capacity": self.capacity,
            "magnitudes": vars(self.magnitudes),
            "used_device": self.used_device,
            "left_chip_path": departure and departure.to_dict(),
        }
