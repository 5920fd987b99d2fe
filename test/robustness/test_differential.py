"""Random programs of views, writes, casts and reductions, on the device and on a model of it.

The model is the CPU, plus the few lines of `Model.finish` in saturation mode.
"""

import random
import warnings

import pytest
import torch

from support import INF, NAN, assert_same
from torch_npu_sim import use_chip

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
VALUES = [0, -0.0, 1, -2, 0.5, 3, 300, -40000, 65504, 1e30, -3e38] * 3 + [INF, -INF, NAN]
OPS_PER_PROGRAM = 50

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[::2],
    lambda x: x[..., 1:] if x.size(-1) > 1 else x,
    lambda x: x.unbind(0)[-1][None],
]
MOVES = [
    lambda x: x.clone(),
    lambda x: x.clone().reshape(-1, 1),  # Whether reshape alone copies depends on the strides.
    lambda x: x.flip(0),
    lambda x: torch.cat([x[:9], x[:1]]),
    lambda x: x.where(x.isfinite(), -INF),
    lambda x: x.masked_fill(x.isnan(), INF),
    lambda x: x.sort(stable=True).values,
]
# Only exactly rounded ops, whose results cannot depend on layout or vector width.
POINTWISE = [
    torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum,
    lambda a, b, **out: torch.clamp(a, min=b, **out),
]  # fmt: skip
IN_PLACE = [torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.clamp_max_]
REDUCTIONS = [
    lambda x: x.amax(0, keepdim=True),
    lambda x: x.min(-1, keepdim=True).values,
    lambda x: x.aminmax(keepdim=True).max,
]


class Model:
    def __init__(self, saturating):
        self.saturating, self.flag = saturating, False

    def finish(self, result, operands_finite):
        if self.saturating:
            self.flag |= bool((~result.isfinite() & operands_finite).any())
            if result.dtype in self.saturating:
                result.copy_(result.nan_to_num())
        return result


def step(rng, model, pool):
    """Applies one random op to the (host, device) pairs in the pool. Returns the new pair."""
    x, pick = rng.choice(pool), rng.random()
    shaped_alike = [pair for pair in pool if pair[0].shape == x[0].shape]
    y, target = rng.choice(shaped_alike), rng.choice(shaped_alike)
    finite = x[0].isfinite() & y[0].isfinite()
    if pick < 0.35:
        return tuple(map(rng.choice(VIEWS + MOVES), x))
    if pick < 0.45:
        dtype = rng.choice([d for d in DTYPES if d != x[0].dtype])
        return model.finish(x[0].to(dtype), x[0].isfinite()), x[1].to(dtype)
    if pick < 0.55:
        assert_same(x[1].argmax(0), x[0].argmax(0))
        reduce = rng.choice(REDUCTIONS)
        return model.finish(reduce(x[0]), x[0].isfinite().all()), reduce(x[1])
    if pick < 0.75:
        op = rng.choice(POINTWISE)
        return model.finish(op(x[0], y[0]), finite), op(x[1], y[1])

    # A write. An operand that shares the target's memory is read first, unless it is the target.
    written = x if pick < 0.9 else target
    x, y = (
        tuple(t.clone() for t in pair) if pair is not written and shares(pair, written) else pair
        for pair in (x, y)
    )
    if pick < 0.9:
        op = rng.choice(IN_PLACE)
        if op is torch.Tensor.clamp_max_ and x[0].dtype != y[0].dtype:
            op = torch.Tensor.sub_
        return model.finish(op(x[0], y[0]), finite), op(x[1], y[1])
    op = rng.choice(POINTWISE[:-1])
    return model.finish(op(x[0], y[0], out=target[0]), finite), op(x[1], y[1], out=target[1])


def shares(a, b):
    return a[0].untyped_storage().data_ptr() == b[0].untyped_storage().data_ptr()


def run_program(seed, saturating):
    rng, model = random.Random(seed), Model(saturating)
    shape = [rng.choice([1, 2, 5, 17, 40]) for _ in range(rng.choice([2, 2, 3]))]
    hosts = (torch.tensor(VALUES)[torch.randint(len(VALUES), shape)] for _ in range(3))
    pool = [(host := h.to(rng.choice(DTYPES)), host.npu()) for h in hosts]
    for _ in range(OPS_PER_PROGRAM):
        pool.append(step(rng, model, pool))
        assert_same(pool[-1][1], pool[-1][0], msg=lambda text: f"program {seed}: {text}")
        if saturating:
            assert torch.npu.utils.npu_check_overflow(0.0) == model.flag, f"program {seed}"
            model.flag = False
    for host, device in pool:
        assert_same(device, host)


@pytest.mark.parametrize("ops", [4000, pytest.param(340_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("chip", "saturating"), [("950", []), ("A2", DTYPES[:2]), ("310B1", DTYPES)]
)
def test_random_programs(chip, saturating, ops):
    warnings.simplefilter("ignore")
    with use_chip(chip, saturate=bool(saturating), strict=False):
        for seed in range(ops // OPS_PER_PROGRAM):
            run_program(seed, saturating)
