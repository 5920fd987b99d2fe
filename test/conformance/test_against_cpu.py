"""Every OpInfo entry against the CPU: all its dtypes forward, and float32 backward."""

import csv
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support import assert_near
from support.opinfo import UNINITIALISED, entries, invoke, on, samples, tensors_in

pytestmark = pytest.mark.usefixtures("lenient")

with Path(__file__).with_name("known_gaps.tsv").open() as table:
    KNOWN_GAPS = {(row["entry"], row["check"]) for row in csv.DictReader(table, delimiter="\t")}


# By the rules in docs/ops.md, these give the CPU's values in another dtype.
OTHER_DTYPES = {
    **dict.fromkeys(["native_layer_norm", "native_batch_norm"], "fp32 statistics"),
    **dict.fromkeys([f"nn.functional.max_pool{n}d" for n in (1, 2, 3)], "int32 indices"),
}


# Row-major factors make some hosts' BLAS sum in another order, which their iterations magnify.
TOLERANCES = {name: {"rtol": 1e-3, "atol": 1e-4} for name in ("svd_lowrank", "pca_lowrank")}


@pytest.fixture(autouse=True)
def expect_known_gaps(request):
    warnings.simplefilter("ignore")
    op = getattr(request.node, "callspec", None) and request.node.callspec.params["op"]
    if op and (op.full_name, request.node.originalname.removeprefix("test_")) in KNOWN_GAPS:
        request.applymarker(pytest.mark.xfail(strict=True, reason="see known_gaps.tsv"))


def compare(actual, expected, exact_answer=None, **tolerances):
    """`exact_answer` lets a 16-bit result differ from the CPU's by being no less accurate."""
    for i, (got, wanted) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if not isinstance(wanted, torch.Tensor):
            assert got == pytest.approx(wanted, nan_ok=True)
            continue
        got = got.cpu()
        try:
            assert_near(got, wanted, equal_nan=True, **tolerances)
        except AssertionError:
            if exact_answer is None or wanted.dtype not in (torch.float16, torch.bfloat16):
                raise
            assert got.dtype == wanted.dtype
            exact = tree_leaves(exact_answer())[i]
            # A step of the CPU's may overflow where the answer does not.
            wanted = wanted.where(wanted.isfinite() | ~got.isfinite(), exact.to(wanted.dtype))
            assert torch.equal(got.isfinite(), wanted.isfinite())
            got, wanted, exact = (t.nan_to_num(0, 0, 0) for t in (got, wanted, exact))
            rounding = torch.finfo(got.dtype).eps * exact.abs().max()
            assert (got - exact).abs().max() <= 2 * (wanted - exact).abs().max() + rounding


def widened(call):
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, call)


def written_in_fp32(op, call):
    wide = widened(on("cpu", op, call))
    invoke(op, wide)
    return tensors_in(wide)


@pytest.mark.parametrize("op", entries("forward"))
def test_forward(op):
    assert any(next(samples(op, dtype), None) for dtype in op.supported_dtypes("cpu"))
    for dtype in sorted(op.supported_dtypes("cpu"), key=str):
        for call in samples(op, dtype):
            host_call, device_call = on("cpu", op, call), on("npu", op, call)
            expected, actual = invoke(op, host_call), invoke(op, device_call)
            if op.name in UNINITIALISED:
                assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
                continue
            if op.name in OTHER_DTYPES and isinstance(actual, tuple):
                rest = zip(actual[1:], expected[1:], strict=True)
                actual = (actual[0], *(got.cpu().to(wanted.dtype) for got, wanted in rest))
            compare(
                actual,
                expected,
                lambda call=call: invoke(op, widened(on("cpu", op, call))),
                **TOLERANCES.get(op.name, {}),
            )
            compare(
                tensors_in(device_call),
                tensors_in(host_call),
                lambda call=call: written_in_fp32(op, call),
            )


def gradients(op, call):
    inputs = [tensor for tensor in tensors_in(call) if tensor.requires_grad]
    outputs = [tensor for tensor in tensors_in(invoke(op, call)) if tensor.requires_grad]
    if not outputs:
        return []
    weights = [torch.linspace(0.5, 1.5, out.numel()).view(out.shape) for out in outputs]
    loss = sum(
        ((out.abs() if out.is_complex() else out) * weight.to(out.device)).sum()
        for out, weight in zip(outputs, weights, strict=True)
    )
    return torch.autograd.grad(loss, inputs, allow_unused=True)


@pytest.mark.parametrize(
    "op",
    [
        entry
        for entry in entries("backward")
        if entry.values[0].supports_autograd
        and torch.float32 in entry.values[0].supported_backward_dtypes("cpu")
    ],
)
def test_backward(op):
    for call in samples(op, torch.float32, requires_grad=True):
        compare(gradients(op, on("npu", op, call)), gradients(op, on("cpu", op, call)))
