"""OpInfo in forward mode, in double backward and on ZeroTensors, each against the CPU.

Both modes hand kernels a ZeroTensor, which has no memory, for each argument without a tangent.
"""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from support import assert_near
from support.opinfo import UNINITIALISED, entries, invoke, on, samples, tensors_in

pytestmark = pytest.mark.usefixtures("lenient")

SAMPLES = 8
SKIPPED = {"to_sparse", *UNINITIALISED}
MISREAD_BY_THE_CPU = {
    "masked.median",
    "median",
    "nanmedian",
    "native_group_norm",
    "nn.functional.group_norm",
}


def with_one(call, position, change):
    """The call, with its float tensor at that position changed."""
    count = itertools.count()

    def visit(tensor):
        return change(tensor) if is_float(tensor) and next(count) == position else tensor

    return tree_map_only(torch.Tensor, visit, call)


def is_float(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def ramp(like):
    return torch.linspace(0.5, 1.5, like.numel()).view(like.shape).to(like.device, like.dtype)


def tangents(op, call, position):
    with forward_ad.dual_level():
        dual = with_one(call, position, lambda x: forward_ad.make_dual(x.clone(), ramp(x)))
        return [forward_ad.unpack_dual(out).tangent for out in tensors_in(invoke(op, dual))]


def second_gradient(op, call, position):
    call = with_one(call, position, lambda x: x.detach().requires_grad_())
    results = tensors_in(invoke(op, call))
    inputs = [tensor for tensor in tensors_in(call) if tensor.requires_grad]
    for _ in range(2):
        # sgn's gradient is a ZeroTensor.
        terms = [(y.abs() + y.sgn().real) * ramp(y).real for y in results if y.requires_grad]
        loss = sum(term.sum() for term in terms)
        results = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    return results


def on_a_zero_tensor(op, call, position):
    def zeros(x):
        make = (
            torch.zeros
            if x.is_cpu and op.name in MISREAD_BY_THE_CPU
            else torch._efficientzerotensor
        )
        return make(x.shape, dtype=x.dtype, device=x.device)

    return [result.clone() for result in tensors_in(invoke(op, with_one(call, position, zeros)))]


def compare_where_the_cpu_runs(op, function):
    warnings.simplefilter("ignore")
    compared = 0
    dtypes = [d for d in (torch.float32, torch.complex64) if d in op.supported_dtypes("cpu")]
    for dtype in dtypes:
        for call in itertools.islice(samples(op, dtype), SAMPLES):
            for position in range(sum(map(is_float, tensors_in(call)))):
                try:
                    expected = function(op, on("cpu", op, call), position)
                except (RuntimeError, TypeError, ValueError):
                    with contextlib.suppress(RuntimeError, TypeError, ValueError):
                        function(op, on("npu", op, call), position)  # It may raise, but not crash.
                    continue
                actual = function(op, on("npu", op, call), position)
                near = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": "max_pool" not in op.name}
                assert_near(actual, expected, equal_nan=True, **near)
                compared += 1
    if not compared:
        pytest.skip("the CPU runs no sample in this mode")


@pytest.mark.parametrize("op", entries("tangents", SKIPPED))
def test_forward_mode(op):
    compare_where_the_cpu_runs(op, tangents)


@pytest.mark.parametrize("op", entries("second", SKIPPED))
def test_double_backward(op):
    compare_where_the_cpu_runs(op, second_gradient)


@pytest.mark.parametrize("op", entries("zeros", SKIPPED))
def test_zero_tensors(op):
    compare_where_the_cpu_runs(op, on_a_zero_tensor)


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: torch.func.jvp(lambda x: torch.addmm(c, x, c, beta=0.5), (x,), (c,))[1],
        lambda x, c: torch.func.grad(lambda x: torch.add(c, x, alpha=2).sgn().sum())(x),
        lambda x, c: torch.func.grad(
            lambda x: torch.func.grad(lambda x: x.var().abs())(x).square().sum()
        )(x),
    ],
)
def test_zero_tensors_in_everyday_formulas(function):
    x, c = torch.randn(2, 3, 3)
    assert_near(function(x.npu(), c.npu()), function(x, c))
