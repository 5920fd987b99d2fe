"""The native ops in each library's spelling, and the inputs that they race on."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy_minmax
import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
OTHER_DTYPES = (torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SIZES = (64, 2_000, 50_000, 250_000, 1_000_000, 8_000_000, 64_000_000)


@dataclasses.dataclass(frozen=True)
class Op:
    """Functions take the inputs, then the dims to reduce (None for all) if the op reduces."""

    torch: Callable[..., Any]
    numpy: Callable[..., Any]
    onnx: tuple[str, ...] = ()
    inputs: int = 1
    reduces: str = ""  # "all", "one" dim, or "any" dims


def _numpy_aminmax(x: np.ndarray, dim: int | None) -> Any:
    return numpy_minmax.minmax(x) if dim is None else (x.min(dim), x.max(dim))


# For min and max with indices, NumPy and ONNX Runtime need only find the indices.
OPS = {
    "isnan": Op(torch.isnan, np.isnan, ("IsNaN",)),
    "isinf": Op(torch.isinf, np.isinf, ("IsInf",)),
    "isfinite": Op(torch.isfinite, np.isfinite),
    "isposinf": Op(torch.isposinf, np.isposinf, ("IsInf:detect_negative",)),
    "isneginf": Op(torch.isneginf, np.isneginf, ("IsInf:detect_positive",)),
    "minimum": Op(torch.minimum, np.minimum, ("Min",), inputs=2),
    "maximum": Op(torch.maximum, np.maximum, ("Max",), inputs=2),
    "fmin": Op(torch.fmin, np.fmin, inputs=2),
    "fmax": Op(torch.fmax, np.fmax, inputs=2),
    "clamp": Op(lambda x: torch.clamp(x, 0, 1), lambda x: x.clip(0, 1), ("Clip:0,1",)),
    "clamp.Tensor": Op(torch.clamp, np.clip, inputs=3),
    "clamp_min": Op(lambda x: torch.clamp_min(x, 0), lambda x: np.maximum(x, 0), ("Clip:0,",)),
    "clamp_max": Op(lambda x: torch.clamp_max(x, 1), lambda x: np.minimum(x, 1), ("Clip:,1",)),
    "min": Op(lambda x, _: torch.min(x), np.min, ("ReduceMin",), reduces="all"),
    "max": Op(lambda x, _: torch.max(x), np.max, ("ReduceMax",), reduces="all"),
    "min.dim": Op(torch.min, np.argmin, ("ArgMin",), reduces="one"),
    "max.dim": Op(torch.max, np.argmax, ("ArgMax",), reduces="one"),
    "amin": Op(torch.amin, np.min, ("ReduceMin",), reduces="any"),
    "amax": Op(torch.amax, np.max, ("ReduceMax",), reduces="any"),
    "aminmax": Op(
        lambda x, dim: torch.aminmax(x, dim=dim),
        _numpy_aminmax,
        ("ReduceMin", "ReduceMax"),
        reduces="one or all",
    ),
    "argmin": Op(torch.argmin, np.argmin, ("ArgMin",), reduces="one or all"),
    "argmax": Op(torch.argmax, np.argmax, ("ArgMax",), reduces="one or all"),
    "unbind": Op(torch.unbind, np.unstack),
}


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dim: int | tuple[int, ...] | None = None
    layout: str = "contiguous"
    values: str = "normal"
    saturate: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        details = [f"dim={self.dim}"] * (self.dim is not None) + [self.layout, self.values]
        details = [d for d in details if d not in ("contiguous", "normal")]
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join(
            [self.op, f"{dtype}{list(self.shape)}", *details, *["saturation"] * self.saturate]
        )

    def make_inputs(self, device: str) -> list[torch.Tensor]:
        return [self._make_input(i, device) for i in range(OPS[self.op].inputs)]

    def _make_input(self, position: int, device: str) -> torch.Tensor:
        shape, layout = list(self.shape), self.layout
        if layout == "one transposed":
            layout = "transposed" if position == OPS[self.op].inputs - 1 else "contiguous"
        if layout == "transposed":
            return self._fill(shape[::-1], position, device).permute(*reversed(range(len(shape))))
        if layout == "channels-last":
            return self._fill([shape[0], *shape[2:], shape[1]], position, device).movedim(-1, 1)
        if layout == "sliced":
            return self._fill([*shape[:-1], shape[-1] + 5], position, device)[..., 2:-3]
        if layout == "every other":
            return self._fill([*shape[:-1], shape[-1] * 2], position, device)[..., ::2]
        if position > 0 and layout.startswith("broadcast"):
            shape[0 if layout == "broadcast row" else -1] = 1
        return self._fill(shape, position, device)

    def _fill(self, shape: list[int], position: int, device: str) -> torch.Tensor:
        count = math.prod(shape)
        if self.values == "sorted":
            values = torch.linspace(0, 100, count).to(self.dtype)
        else:
            # Tiling a long random block is much quicker than drawing 64 million numbers.
            generator = torch.Generator().manual_seed(position)
            block = torch.randn(min(count, 1_000_003), generator=generator) * 20
            if self.values == "NaN":
                block[block > -20] = math.nan
            values = block.to(self.dtype).repeat(-(-count // len(block)))[:count]
        return values.view(shape).to(device)


def _near(rng: random.Random, size: float) -> int:
    return max(1, round(size * rng.uniform(0.8, 1.25)))


def standard_cases(rng: random.Random) -> Iterator[Case]:
    """Every op, float dtype and size class, on a contiguous matrix of fresh proportions."""
    for size in SIZES:
        for name, op in OPS.items():
            for dtype in FLOATS:
                rows = _near(rng, math.sqrt(size))
                dims = {"": [None], "all": [None], "one or all": [None, 0, 1]}.get(
                    op.reduces, [0, 1]
                )
                yield Case(name, dtype, (rows, -(-size // rows)), rng.choice(dims))


def _draw_shape(rng: random.Random, size: float) -> list[int]:
    short = rng.choice([2, 3, 4, 5, 7, 10, 16, 24, 50])
    proportions = rng.choice(["square", "tall", "wide", "3-D", "short middle", "4-D"])
    leading = {
        "square": [_near(rng, size**0.5)],
        "tall": [_near(rng, size / short)],
        "wide": [short],
        "3-D": [_near(rng, size ** rng.uniform(0.15, 0.45)) for _ in range(2)],
        "short middle": [_near(rng, (size / short) ** rng.uniform(0.2, 0.8)), short],
        "4-D": [_near(rng, size**0.15), short, _near(rng, (size**0.85 / short) ** 0.5)],
    }[proportions]
    return [*leading, short if proportions == "tall" else max(2, round(size / math.prod(leading)))]


def varied_cases(rng: random.Random, count: int) -> Iterator[Case]:
    """Random ops, dtypes, shapes, layouts and values."""
    for _ in range(count):
        name, op = rng.choice(list(OPS.items()))
        size = 10 ** rng.uniform(1.8, 5.5 if name == "unbind" else 7.3)
        shape = _draw_shape(rng, size)
        dtype = rng.choice(FLOATS if rng.random() < 0.7 else OTHER_DTYPES)
        layouts = ["contiguous"] * 3 + ["transposed", "sliced", "every other"]
        layouts += ["channels-last"] * 3 * (len(shape) == 4)
        layouts += ["broadcast row", "broadcast column", "one transposed"] * (op.inputs > 1)
        dim: int | tuple[int, ...] | None = None
        if op.reduces == "any":
            dim = tuple(sorted(rng.sample(range(len(shape)), rng.randrange(1, len(shape)))))
        elif op.reduces == "one" or (op.reduces == "one or all" and rng.random() < 0.7):
            dim = rng.randrange(len(shape))
        values = rng.choice(["normal"] * 4 + ["sorted"] + ["NaN"] * dtype.is_floating_point)
        yield Case(name, dtype, tuple(shape), dim, rng.choice(layouts), values, rng.random() < 0.2)
