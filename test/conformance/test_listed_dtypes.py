"""Every op runs with every dtype that its record lists, and agrees with the CPU in a wider one.

The calls are those that OpInfo's float32 samples lead to, forward and backward.
"""

# ruff: noqa: E501

import itertools
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_npu_sim
from support import to_device
from support.opinfo import entries, invoke, on, samples, tensors_in
from support.records import dtype_lists, facts_of

SAMPLES = 16
aten = torch.ops.aten
SIGNS_ARE_FREE = {aten._linalg_svd.default}
# The chip's check passes integers, but no source says what it makes of them.
FLOATS_ONLY = {aten.linalg_vector_norm.default, aten.normal.Tensor_Tensor}
INDICES = {torch.uint8, torch.int8, torch.int16, torch.int32}
# The lists err wide for the others, so they promise nothing there.
WIDER = {
    **dict.fromkeys([torch.bool, *INDICES, torch.int64], torch.float64),
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], torch.float64),
    **dict.fromkeys([torch.complex64, torch.complex128], torch.complex128),
}


def smallest_size(call):
    return min((tensor.numel() for tensor in tensors_in(call)[:2]), default=0)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if dtype_lists(facts_of(op), "A2"):
            named = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
            copy = tree_map_only(torch.Tensor, torch.clone, named | (kwargs or {}))
            self.seen[op] = max(self.seen.get(op, copy), copy, key=smallest_size)
        return op(*args, **(kwargs or {}))


def calls_of(entry):
    gradient = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    dtype = min(entry.supported_dtypes("cpu"), key=lambda d: (d != torch.float32, str(d)))
    with Calls() as calls:
        for call in itertools.islice(samples(entry, dtype, requires_grad=gradient), SAMPLES):
            results = [r for r in tensors_in(invoke(entry, on("cpu", entry, call))) if r.grad_fn]
            torch.autograd.backward(results, [torch.rand_like(r) for r in results])
    return calls.seen


def converted(call, names, dtype):
    def convert(tensor):
        whole = not dtype.is_floating_point and not dtype.is_complex and tensor.is_floating_point()
        return (tensor.abs().clamp(0, 5).nan_to_num() + 1 if whole else tensor).detach().to(dtype)

    return {
        name: tree_map_only(torch.Tensor, convert, value) if name in names else value
        for name, value in call.items()
    }


def variants(op, call):
    """Each is a call, and the same values in a wider dtype."""
    lists = dtype_lists(facts_of(op), "A2")
    dtype_of = {name: t[0].dtype for name, value in call.items() if (t := tensors_in(value))}
    values = {name for name, dtype in dtype_of.items() if dtype == torch.float32}
    if judged := [dtypes for names, dtypes in lists.items() if set(names.split("+")) & values]:
        # Integers cannot hold a float that is written to them, or the call's other numbers.
        numbers = [
            n for name, n in call.items() if isinstance(n, int | float) and "dim" not in name
        ]
        needs_floats = (
            op._schema.is_mutable or op in FLOATS_ONLY or any(n < 0 or n % 1 for n in numbers)
        )
        for dtype in set.intersection(*judged, set(WIDER)):
            if needs_floats and not (dtype.is_floating_point or dtype.is_complex):
                continue
            narrow = converted(call, values, dtype)
            yield dtype, narrow, converted(narrow, values, WIDER[dtype])
    for name in {name for name in lists if dtype_of.get(name) == torch.int64} if values else ():
        for dtype in lists[name] & INDICES:
            narrow = converted(call, {name}, dtype)
            yield f"{name} {dtype}", narrow, converted(narrow, {name}, torch.int64)


def compare(actual, expected):
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if got.dtype in (torch.float16, torch.bfloat16) and got.numel():
            # Rounded once, it is within a unit in the last place, or noise beside its neighbours.
            scale = wanted.nan_to_num(0, 0, 0).abs().max().item()
            near = {"rtol": torch.finfo(got.dtype).eps, "atol": 5e-5 * scale + 1e-7}
            torch.testing.assert_close(got.cpu(), wanted.to(got.dtype), equal_nan=True, **near)
        elif got.shape == wanted.shape:
            torch.testing.assert_close(
                got.cpu(), wanted.to(got.dtype), equal_nan=True, rtol=1e-3, atol=1e-3
            )


def check(op, call):
    """Returns how many dtypes it could check."""
    checked = 0
    for label, narrow, wide in variants(op, call):
        try:
            expected = op(**tree_map_only(torch.Tensor, torch.clone, wide))
        except (RuntimeError, TypeError):
            continue
        try:
            actual = op(**to_device(narrow))
            if torch.Tag.nondeterministic_seeded not in op.tags and op not in SIGNS_ARE_FREE:
                compare(actual, expected)
        except (AssertionError, RuntimeError, TypeError, IndexError) as error:
            pytest.fail(f"{op} in {label}: {error}")
        checked += 1
    return checked


@pytest.fixture(autouse=True)
def a2_with_the_cpus_formulas(exact_products):
    warnings.simplefilter("ignore")
    torch.npu.use_compatible_impl(True)
    with torch_npu_sim.use_chip("A2", strict=False):
        yield


@pytest.mark.parametrize("entry", entries("listed", {"to_sparse"}))
def test_opinfo_calls(entry):
    for op, call in calls_of(entry).items():
        check(op, call)


def square(*batch):
    return torch.rand(*batch, 3, 3) + 3 * torch.eye(3)


def other_calls():
    """Ops that OpInfo does not reach, or that PyTorch takes apart before a dispatch mode sees them."""
    x, image, kernel = torch.rand(4, 3) + 0.1, torch.rand(2, 3, 6, 6), torch.rand(3, 3, 2, 2)
    channel = torch.rand(3) + 0.5
    # fmt: off
    return [
        (aten._add_relu.Tensor, x, -x.flip(0)), (aten._addmm_activation.default, x, x, square()),
        (aten._aminmax.default, x), (aten.argsort.default, torch.randperm(5).float()),
        (aten.adaptive_avg_pool2d.default, image, [4, 4]), (aten.adaptive_avg_pool3d.default, image, [2, 4, 4]),
        (aten.affine_grid_generator.default, torch.rand(1, 2, 3), [1, 1, 4, 4], False),
        (aten.cdist.default, x, x + 1),
        (aten.conv_tbc.default, torch.rand(6, 2, 3), square(2), channel),
        (aten.embedding_renorm_.default, x, torch.tensor([0, 2]), 0.5, 2.0),
        (aten.fill_diagonal_.default, square(), 2), (aten.inverse.default, square()),
        (aten.isclose.default, x, x.flip(0)), (aten.isfinite.default, x), (aten.kl_div.default, x.log(), x),
        (aten.l1_loss.default, x, x.flip(0) + 1), (aten.linalg_cholesky.default, torch.eye(3) + 1),
        (aten.matmul.default, square(2), x.t()), (aten.slogdet.default, square()),
        (aten.multilabel_margin_loss.default, x, torch.tensor([[0, -1, 1]] * 4)),
        (aten.slow_conv_dilated2d.default, image, kernel, [2, 2]), (aten.slow_conv_transpose2d.default, image, kernel, [2, 2]),
        (aten._slow_conv2d_forward.default, image, kernel, [2, 2], None, [1, 1], [0, 0]),
        (aten.unique_dim.default, x.round(), 0),
    ]
    # fmt: on


def test_other_calls():
    for op, *arguments in other_calls():
        call = dict(zip((a.name for a in op._schema.arguments), arguments, strict=False))
        assert check(op, call), op
