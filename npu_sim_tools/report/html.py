"""The report as one web page, with no scripts and nothing to fetch."""

import dataclasses
import math
import shlex

import jinja2

from npu_sim_tools.findings import FP16_MAX, Magnitudes
from npu_sim_tools.report import ChipRun, overview, short

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 860, 15, 290


@dataclasses.dataclass
class _Series:
    module: str
    peak: float
    points: str
    colour: str | None


class _Chart:
    """Magnitudes on a log scale. The modules nearest the limit get a colour and a name."""

    left, right, top, bottom = _LEFT, _RIGHT, _TOP, _BOTTOM

    def __init__(self, magnitudes: Magnitudes) -> None:
        ranked = sorted(magnitudes.by_module.items(), key=lambda item: -max(item[1]))
        ranked = [(module, values) for module, values in ranked if max(values) > 0]
        peaks = [max(values) for _, values in ranked]
        self._low = max(math.floor(math.log10(min(1, *peaks))), -4) if peaks else 0
        self._high = math.ceil(math.log10(max([FP16_MAX, *peaks])))
        self._magnitudes = magnitudes
        self.series = [
            _Series(
                module,
                max(values),
                self._points(values),
                _COLOURS[i] if i < len(_COLOURS) else None,
            )
            for i, (module, values) in enumerate(ranked)
        ]
        self.limit = self._y(FP16_MAX)
        stride = math.ceil((self._high - self._low) / 10)
        self.y_ticks = [
            (f"1e{p}", self._y(10.0**p)) for p in range(self._low, min(self._high, 308) + 1, stride)
        ]
        steps = sorted({max(1, round(magnitudes.steps * quarter / 4)) for quarter in range(5)})
        self.x_ticks = [(step, self._x(step - 0.5)) for step in steps]

    def _x(self, steps: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * min(steps / self._magnitudes.steps, 1), 1)

    def _y(self, value: float) -> float:
        share = max(math.log10(value) - self._low, 0) / (self._high - self._low)
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    def _points(self, values: list[float]) -> str:
        width = self._magnitudes.steps_per_point
        # A lone point is drawn across its whole step, so that it shows.
        offsets = (0, 1) if sum(value > 0 for value in values) == 1 else (0.5,)
        return " ".join(
            f"{self._x((i + offset) * width)},{self._y(value)}"
            for i, value in enumerate(values)
            if value > 0
            for offset in offsets
        )


def render(program: list[str], runs: list[ChipRun]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("npu_sim_tools.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html.jinja").render(
        program=shlex.join(program),
        overview=overview(runs),
        runs=[(run, _Chart(run.report.magnitudes)) for run in runs],
        short=short,
        fp16_max=FP16_MAX,
    )
