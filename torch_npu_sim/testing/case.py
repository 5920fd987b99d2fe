"""A TestCase with the vendor's comparisons. They run on the host, where no chip rounds them."""

# ruff: noqa: PT009

import os
import random
import unittest
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np
import torch

from torch_npu_sim.testing.inputs import set_npu_device


def run_tests() -> None:
    unittest.main()


def _on_host(value: Any, like: object = None) -> torch.Tensor:
    """A list takes the dtype of the tensor that it is compared with."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, Sequence) and isinstance(like, torch.Tensor):
        return torch.as_tensor(value, dtype=like.dtype, device="cpu")
    return torch.from_numpy(np.array(value))


def _count_outliers(x: torch.Tensor, y: torch.Tensor, tolerance: float) -> int:
    """By absolute or by relative error, whichever finds fewer."""
    floor = 6e-8 if x.dtype == torch.float16 else 1e-9
    # In fp16 the vendor's arithmetic rounds, and that decides the cases at the tolerance.
    x, y = (x, y) if x.dtype == torch.float16 else (x.double(), y.double())
    error = (y - x).abs().masked_fill(x.isnan(), 0)
    relative = error / (torch.maximum(x.abs(), y.abs()) + floor)
    return min(int((~(each <= tolerance)).sum()) for each in (error, relative))


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """The tolerance is also the share of elements that may miss it, except in bf16."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        x, y = _on_host(x, like=y), _on_host(y, like=x)
        x = x.to(y.dtype) if auto_trans_dtype else x
        note = f". {message}" if message else ""
        if x.shape != y.shape:
            self.fail(f"shape error: {list(x.shape)} and {list(y.shape)}{note}")
        if x.dtype != y.dtype:
            self.fail(f"dtype error: {x.dtype} and {y.dtype}{note}")
        tolerance = prec16 if x.dtype in (torch.float16, torch.bfloat16) else prec
        if x.dtype == torch.bool:
            outliers, allowed = int((x != y).sum()), 0.0
        elif x.dtype == torch.bfloat16:
            outliers, allowed = int((~torch.isclose(x, y, tolerance, tolerance)).sum()), 0.0
        elif x.is_complex() or (x.is_floating_point() and x.element_size() == 1):
            self.fail(f"assertRtolEqual does not take {x.dtype}{note}")
        elif not torch.equal(x.isnan(), y.isnan()):
            self.fail(f"result error: the NaNs are in different places{note}")
        else:
            outliers, allowed = _count_outliers(x, y, tolerance), x.numel() * tolerance
        if outliers > allowed:
            self.fail(
                f"result error: {outliers} of {x.numel()} elements miss the tolerance {tolerance}. "
                f"The largest difference is {float((x.double() - y.double()).abs().max())}{note}"
            )

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers and tensors, in any nesting, may differ by `prec`. It is an absolute error."""
        if isinstance(prec, str):
            message = prec
        if prec is None or isinstance(prec, str):
            prec = self.precision
        options = prec, message, allow_inf, exact_dtype
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                super().assertEqual(x.dtype, y.dtype, message)
            self._assert_near(x, y, prec, message, allow_inf)
        elif any(isinstance(each, Number | np.bool_) for each in (x, y)):
            x, y = (each.item() if hasattr(each, "item") else each for each in (x, y))
            if x != y:
                self.assertLessEqual(abs(x - y), prec, message or f"{x} != {y}")
            self.assertTrue(allow_inf or abs(x) != torch.inf, "Inf needs allow_inf=True")
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            keys = list if isinstance(x, OrderedDict) and isinstance(y, OrderedDict) else set
            super().assertEqual(keys(x), keys(y), message)
            self.assertEqual([x[key] for key in x], [y[key] for key in x], *options)
        elif all(isinstance(v, Iterable) and not isinstance(v, str | bytes | Set) for v in (x, y)):
            super().assertEqual(len(x), len(y), message)
            for left, right in zip(x, y, strict=True):
                self.assertEqual(left, right, *options)
        else:
            super().assertEqual(x, y, message)

    def _assert_near(
        self, x: torch.Tensor, y: torch.Tensor, prec: float, message: str, allow_inf: bool
    ) -> None:
        """`y` is rounded to the dtype of `x`, unless that is a 16-bit float on the host."""
        is_widened = x.device.type == "cpu" and x.dtype in (torch.float16, torch.bfloat16)
        wide = torch.complex128 if x.is_complex() else torch.float64
        x, y = (_on_host(v.dequantize() if v.is_quantized else v.to_dense()) for v in (x, y))
        x, y = x.to(wide), y.to(torch.float32 if is_widened else x.dtype).to(wide)
        torch.testing.assert_close(
            x, y, rtol=0, atol=prec, equal_nan=True, msg=lambda why: f"{why}\n{message}".strip()
        )
        self.assertTrue(allow_inf or not x.isinf().any(), "Inf needs allow_inf=True")

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        try:
            self.assertEqual(x, y, prec, allow_inf=True)
        except (self.failureException, TypeError):
            return
        self.fail(f"{x} equals {y}. {prec if isinstance(prec, str) else message}".strip())

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool = False,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg or "", allow_inf)
