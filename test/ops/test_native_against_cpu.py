"""Seeded random calls of every native op. Values, strides and errors must be the CPU's."""

import math
import random
import warnings

import pytest
import torch

from support import FLOATS, INF, INTEGERS, NAN, assert_same, run, to_device
from torch_npu_sim import _C, use_chip

pytestmark = pytest.mark.usefixtures("lenient")

DTYPES = [*FLOATS, *FLOATS, *INTEGERS, torch.bool]
ODD_DTYPES = [torch.complex64, torch.complex128, torch.uint16, torch.uint64, torch.float8_e5m2]
SIZES = [
    0,
    1,
    1,
    2,
    2,
    3,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    33,
    64,
    65,
    129,
    300,
    1100,
    4200,
    40001,
]


def draw_shape(rng):
    limit = rng.choice([50, 5_000, 5_000, 400_000])
    while True:
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5]))]
        if math.prod(size or 50 for size in shape) <= limit:
            return shape


def draw_values(rng, shape, dtype):
    spread = rng.choice([2, 100])  # A small spread makes ties.
    values = torch.randint(-spread, spread, shape)
    if not (dtype.is_floating_point or dtype.is_complex):
        scale = 1 if dtype not in INTEGERS else rng.choice([1, torch.iinfo(dtype).max // 100])
        return (values * scale).to(dtype)
    values = values.float() / 4 - rng.choice([0, 0, 50])
    for special in rng.sample([NAN, -NAN, INF, -INF, -0.0, 1e-7], rng.choice([0, 0, 1, 2, 6])):
        share = rng.choice([2 / (values.numel() + 2), 0.3, 1])
        values = values.masked_fill(torch.rand(shape) < share, special)
    if dtype.is_complex:
        values = torch.complex(values, values.flip(list(range(len(shape)))))
    return values.to(dtype)


def draw_tensor(rng, shape, dtype):
    layout = rng.choice(["dense", "dense", "permuted", "sliced", "both", "expanded"])
    order = list(range(len(shape)))
    if layout in ("permuted", "both"):
        rng.shuffle(order)
    steps = [1] * len(shape)
    if layout in ("sliced", "both") and shape:
        steps[rng.randrange(len(shape))] = rng.choice([1, 2, 3, 5])
    padding = layout in ("sliced", "both") and rng.random() < 0.5
    stored = [shape[d] * steps[d] + padding for d in order]
    if layout == "expanded":
        stored = [min(size, rng.choice([1, size])) for size in stored]
    tensor = draw_values(rng, stored, dtype).permute([order.index(d) for d in range(len(shape))])
    if layout == "expanded":
        return tensor.expand(shape)
    return tensor[tuple(slice(int(padding), None, step) for step in steps)]


def draw_dtype(rng):
    return rng.choice(ODD_DTYPES if rng.random() < 0.05 else DTYPES)


def draw_partner(rng, first):
    shape = list(first.shape)
    if rng.random() < 0.4:
        shape = [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]]
    if rng.random() < 0.02:
        shape = [6]
    return draw_tensor(rng, shape, first.dtype if rng.random() < 0.8 else draw_dtype(rng))


def draw_number(rng):
    return rng.choice([None, -3, 0, 2, 7, -0.0, 0.3, -1.5, True, 300, 1e6, INF, -INF, NAN])


def draw_call(rng, name):
    x = draw_tensor(rng, draw_shape(rng), draw_dtype(rng))
    dim = rng.randint(-x.dim() - 1, x.dim()) if rng.random() < 0.1 else rng.randrange(x.dim() or 1)
    keepdim = {"keepdim": rng.random() < 0.5}
    if name.startswith("is") or name.endswith("whole"):
        return [x], {}
    if name in ("amin", "amax"):
        return [x, rng.sample(range(x.dim()), rng.randint(0, x.dim()))], keepdim
    if name in ("aminmax", "argmin", "argmax"):
        # For a 0-dim tensor and a dim, the CPU's argmax reads a size that does not exist.
        return [x], {"dim": rng.choice([None, dim, dim]) if x.dim() else None, **keepdim}
    if name.endswith("dim"):
        return [x, dim], keepdim
    if name == "unbind":
        return [x if x.numel() < 5000 else x[..., :9].narrow(0, 0, 1), dim], {}
    count = 2 if name.startswith("clamp.") else 1
    if name.endswith("number"):
        return [x, *(draw_number(rng) for _ in range(count))], {}
    partners = [draw_partner(rng, x) for _ in range(count)]
    if rng.random() < 0.3:
        x, partners[-1] = partners[-1], draw_partner(rng, x) if rng.random() < 0.3 else x
    if count == 2 and rng.random() < 0.4:
        partners[rng.randrange(2)] = None
    return [x, *partners], {}


def draw_out(rng, result):
    dtype = result.dtype if rng.random() < 0.8 else rng.choice(DTYPES)
    return draw_tensor(rng, rng.choice([[0], result.shape, result.shape, [3]]), dtype)


def outcome(function, args, kwargs):
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return error
    return list(result) if isinstance(result, tuple) else [result]


def strides(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for size, step in pairs if size > 1 and tensor.numel()]


KEEP_STRIDES = {torch.isposinf, torch.isneginf, torch.fmin, torch.fmax, torch.unbind}


# An older torch's CPU kernel drops a NaN that is clamp's only bound, though clamp_min keeps it.
CPU_DROPS_LONE_NAN_BOUND = not torch.ones(1).clamp(float("nan")).isnan()


def cpu_is_wrong(function, args):
    bounds = [str(bound) for bound in args[1:] if not torch.is_tensor(bound)]
    lone_nan = function.__name__ in ("clamp", "clamp_") and sorted(bounds) == ["None", "nan"]
    return lone_nan and CPU_DROPS_LONE_NAN_BOUND


def has_bound_beyond_dtype(x, *bounds):
    info = x.dtype in INTEGERS and torch.iinfo(x.dtype)
    return bool(info) and any(isinstance(n, int) and not info.min <= n <= info.max for n in bounds)


def check_call(function, args, kwargs):
    if cpu_is_wrong(function, args):
        return None
    on_device = to_device((args, kwargs))
    expected = outcome(function, args, kwargs)
    fallbacks = _C.cpu_kernel_calls()
    actual = outcome(function, *on_device)
    if isinstance(expected, Exception):
        assert type(actual) is type(expected), (actual, expected)
        assert str(actual) == str(expected)
        return None
    assert not isinstance(actual, Exception), actual
    mismatched_out = (
        isinstance(out := kwargs.get("out"), torch.Tensor) and out.dtype != args[0].dtype
    )
    # The CPU has no kernel for odd dtypes, but lets empty and 0-dim tensors of them through.
    odd = any(torch.is_tensor(x) and x.dtype in ODD_DTYPES for x in args)
    odd &= not function.__name__.startswith("is")
    odd |= args[0].dtype == torch.bool and function.__name__.startswith("arg")
    odd |= function.__name__.startswith("clamp") and has_bound_beyond_dtype(*args)
    if not (odd or args[0].dtype == torch.float8_e5m2 or (len(args) == 1 and mismatched_out)):
        assert _C.cpu_kernel_calls() == fallbacks
    for got, wanted in zip(actual, expected, strict=True):
        assert got.is_npu
        if (
            function not in KEEP_STRIDES
            and not function.__name__.endswith("_")
            and "out" not in kwargs
        ):
            assert got.is_contiguous()
        else:
            assert strides(got) == strides(wanted)
        if wanted.dtype != torch.float8_e5m2:
            assert_same(got.cpu(), wanted)
    return expected


NAMES = """
    isnan isinf isfinite isposinf isneginf minimum maximum fmin fmax min.other max.other
    clamp.number clamp.tensor clamp_min.number clamp_min.tensor clamp_max.number clamp_max.tensor
    min.whole max.whole min.dim max.dim amin amax aminmax argmin argmax unbind
""".split()  # noqa: SIM905


@pytest.mark.parametrize("calls", [150, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_matches_the_cpu(name, calls):
    warnings.simplefilter("ignore")
    function = getattr(torch, name.partition(".")[0])
    for index in range(calls):
        rng = random.Random(f"{name} {index}")
        args, kwargs = draw_call(rng, name)
        try:
            results = check_call(function, args, kwargs)
            if results and name not in ("isnan", "isinf", "isfinite", "unbind") and index % 3 == 0:
                outs = tuple(draw_out(rng, result) for result in results)
                if not any(0 in out.stride() for out in outs):
                    check_call(function, args, {**kwargs, "out": (outs[1:] and outs) or outs[0]})
            if name.startswith("clamp") and index % 3 == 1:
                check_call(getattr(torch.Tensor, function.__name__ + "_"), args, kwargs)
        except AssertionError as error:
            shown = [(a.dtype, a.shape, a.stride()) if torch.is_tensor(a) else a for a in args]
            raise AssertionError(f"call {index}: {shown} {kwargs}: {error}") from error


@pytest.mark.parametrize(
    "name", [name for name in NAMES if not name.startswith(("is", "arg", "unbind", "fm"))]
)
def test_saturates_the_ieee_result_once(name):
    """A partial result that was saturated early would lose to a number that NaN beats."""
    function = getattr(torch, name.partition(".")[0])
    with use_chip("Ascend310B1", strict=False):
        for index in range(100):
            args, kwargs = draw_call(random.Random(f"saturated {name} {index}"), name)
            if isinstance(expected := outcome(function, args, kwargs), Exception):
                continue
            for got, wanted in zip(
                outcome(function, *to_device((args, kwargs))), expected, strict=True
            ):
                if wanted.dtype in (torch.float16, torch.bfloat16, torch.float32):
                    assert_same(got.cpu(), wanted.nan_to_num(), msg=f"call {index}")


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_sets_match_too(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is either this host's best, which the other tests use, or absent")
    files = [__file__, __file__.replace("test_native_against_cpu", "test_native_cases")]
    selection = ["-k", "not lower_instruction", "-q", "-p", "no:cacheprovider"]
    run("-m", "pytest", *files, *selection, env={"ATEN_CPU_CAPABILITY": capability})
