"""Expands a test method into one for each of its dtypes and storage formats."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_sim.testing.conditions import Test


def _varies(axis: str, values: tuple[object, ...]) -> Callable[[Test], Test]:
    if not values:
        raise RuntimeError(f"No {axis}s given")

    def mark(test: Test) -> Test:
        setattr(test, f"{axis}s", values)
        return test

    return mark


def Dtypes(*dtypes: torch.dtype) -> Callable[[Test], Test]:
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise RuntimeError(f"Unknown dtype in {dtypes}")
    return _varies("dtype", dtypes)


def Formats(*formats: int) -> Callable[[Test], Test]:
    return _varies("format", formats)


def _variant(test: Test, chosen: dict[str, object]) -> Test:
    """A parameter gets the value of the axis that is part of its name, as in `npu_format`."""
    names = inspect.signature(test).parameters
    arguments = {name: chosen[axis] for name in names for axis in chosen if axis in name}
    if "device" in names:
        arguments["device"] = "npu"

    @functools.wraps(test)
    def run(self: object) -> Any:
        return test(self, **arguments)

    return run


def instantiate_tests(cls: type) -> type:
    for name, test in list(vars(cls).items()):
        if axes := [axis for axis in ("dtype", "format") if hasattr(test, f"{axis}s")]:
            delattr(cls, name)
            for values in itertools.product(*(getattr(test, f"{axis}s") for axis in axes)):
                suffix = "".join(f"_{str(value).removeprefix('torch.')}" for value in values)
                setattr(cls, name + suffix, _variant(test, dict(zip(axes, values, strict=True))))
    return cls
