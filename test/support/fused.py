"""Compares a fused op with a formula that the CPU evaluates in float64."""

import pytest
import torch

from support import assert_near, npu
from support.opinfo import tensors_in

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str
)


def ints(values):
    return npu(values, torch.int32)


def check_against(formula, op, *inputs, grad=True):
    """One rounding of each result is all the error allowed. Returns the op's results."""
    exact_inputs = [x.double().requires_grad_(grad) for x in inputs]
    device_inputs = [x.npu().requires_grad_(grad) for x in inputs]
    expected, results = tensors_in(formula(*exact_inputs)), op(*device_inputs)
    actual = tensors_in(results)[: len(expected)]
    assert actual[0].dtype == inputs[0].dtype
    if grad:
        weights = torch.randn(expected[0].shape).to(actual[0].dtype)
        expected += torch.autograd.grad(expected[0], exact_inputs, weights.double())
        actual += torch.autograd.grad(actual[0], device_inputs, weights.npu())
    for got, wanted in zip(actual, expected, strict=True):
        rtol = torch.finfo(got.dtype).eps / 2 + 1e-5
        assert_near(got.detach().cpu().double(), wanted.detach(), rtol=rtol, atol=1e-5)
    return results
