"""The routing of a mixture of experts at inference, and npu_ffn."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from support import assert_near, assert_same, npu, to_device
from support.fused import check_against, each_dtype, ints
from torch_npu_sim import use_chip

# Sorted by expert, the choices are 1 3 6 | 4 | | 0 2 5 7.
EXPERTS = [[3, 0], [3, 0], [1, 3], [0, 3]]
ORDER = [1, 3, 6, 4, 0, 2, 5, 7]
TOKENS = [choice // 2 for choice in ORDER]
ROWS = [ORDER.index(choice) for choice in range(8)]

pytestmark = pytest.mark.usefixtures("on_a2")


def ones(*shape):
    return torch.ones(shape, dtype=torch.half).npu()


def route(x, op="v2", **options):
    op = getattr(torch_npu, f"npu_moe_init_routing_{op}")
    return op(x.npu(), ints(EXPERTS), **to_device({"expert_num": 4, **options}))


def int8_rows(x):
    scale = x.double().abs().amax(-1, keepdim=True) / 127
    return (x / scale).nan_to_num().round().to(torch.int8), scale.float().flatten()


@pytest.mark.parametrize("active", [4, 2])
def test_the_first_form(active):
    x, numbers = torch.randn(4, 3), torch.arange(8, dtype=torch.int32).view(2, 4).T
    rows, places, experts = torch_npu.npu_moe_init_routing(
        x.npu(), numbers.npu(), ints(EXPERTS), active
    )
    assert_same(rows, x[TOKENS[: 2 * active]])
    assert places.tolist() == ROWS[::2] + ROWS[1::2]
    assert experts.tolist() == [0, 0, 0, 1, 3, 3, 3, 3]
    assert torch_npu.npu_moe_compute_expert_tokens(experts, 5).tolist() == [3, 4, 4, 8, 8]
    assert torch_npu.npu_moe_compute_expert_tokens(experts, 3).tolist() == [3, 4, 4]


@pytest.mark.parametrize(
    ("form", "tally"), [(0, [1, 1, 5]), (1, [1, 0, 4]), (2, [[1, 1], [3, 4], [0, 0], [0, 0]])]
)
def test_a_range_of_experts(form, tally):
    x, scale = torch.randint(-9, 9, (4, 3), dtype=torch.int8), torch.rand(4)
    options = {"expert_tokens_num_type": form, "expert_tokens_num_flag": True}
    rows, places, counts, scales = route(x, scale=scale, active_expert_range=[1, 4], **options)
    assert_same((rows[:5], scales[:5]), (x[TOKENS[3:]], scale[TOKENS[3:]]))
    assert places.tolist() == [max(row - 3, -1) for row in ROWS]
    assert_same(counts, torch.tensor(tally))


def test_sources_and_a_limit_on_rows():
    x = torch.randn(4, 3)
    rows, sources, *_ = route(x, active_num=5, row_idx_type=1)
    assert_same((rows, sources), (x[TOKENS[:5]], ints(ORDER)))


def test_no_tokens():
    rows, _, counts, _ = torch_npu.npu_moe_init_routing_v2(
        ones(0, 3), ones(0, 2).int(), expert_num=2, quant_mode=1, expert_tokens_num_flag=True
    )
    assert (rows.shape, counts.tolist()) == ((0, 3), [0, 0])


def test_the_310p_gives_running_totals():
    with use_chip("Ascend310P3"):
        assert_same(route(ones(4, 3), expert_tokens_num_type=1)[2], ints([3, 4, 4, 8]))


def test_a_capacity():
    x, options = torch.randn(4, 3), {"drop_pad_mode": 1, "expert_capacity": 2}
    expected = F.pad(x, (0, 0, 0, 1))[torch.tensor([[0, 1], [2, -1], [-1, -1], [0, 1]])]
    rows, places, counts, _ = route(
        x, expert_tokens_num_type=1, expert_tokens_num_flag=True, **options
    )
    assert_same(rows, expected)
    assert (places.tolist(), counts.tolist()) == ([6, 0, 7, 1, 2, -1, -1, -1], [3, 1, 0, 4])

    rows, _, tally, counts, scale = route(
        x, "quant", expert_tokens_before_capacity_flag=True, **options
    )
    assert_near((rows, scale), int8_rows(expected))
    assert (tally, counts.tolist()) == (None, [3, 1, 0, 4])


@pytest.mark.parametrize("op", ["v2", "quant"])
@pytest.mark.parametrize("smoothed", [0, 1, 4])
def test_dynamic_int8(op, smoothed):
    x, smoothing = torch.randn(4, 6).half(), torch.rand(smoothed, 6) if smoothed else None
    rows, places, *_, scale = route(x, op, scale=smoothing, quant_mode=1)
    factors = smoothing.expand(4, 6)[[0, 0, 0, 1, 3, 3, 3, 3]] if smoothed else 1
    assert_near((rows, scale), int8_rows(x[TOKENS].double() * factors))
    assert places.tolist() == ROWS


@pytest.mark.parametrize(("op", "last"), [("v2", 3), ("quant", 2)])
def test_static_int8(op, last):
    """The older op rounds to fp16 first, and so meets a tie."""
    x = torch.tensor([0.25, 0.75, 100, 0.7501]).expand(4, 4)
    rows, *_ = route(x, op, scale=torch.tensor([2.0]), offset=torch.ones(1), quant_mode=0)
    assert rows.tolist() == [[2, 2, 127, last]] * 8


@pytest.mark.parametrize(("mode", "tally"), [(1, [3, 4, 4, 8]), (2, [3, 1, 0, 4])])
def test_tallies_of_the_quantising_form(mode, tally):
    assert_same(route(ones(4, 2), "quant", expert_tokens_num_mode=mode)[2], ints(tally))


@pytest.mark.parametrize(
    ("modes", "block", "power", "least"),
    [
        ((2, 3), 32, True, 0),
        ((16, 17), 32, True, 1e-4),
        ((4, 5), 128, True, 0),
        ((14, 15), 128, True, 1e-4),
        ((11, 12), 128, False, 0),
    ],
)
def test_blocks_of_fp8(modes, block, power, least):
    x = (torch.randn(4, 256) * torch.tensor([[1], [1e-6], [50], [1]])).bfloat16()
    blocks = x[TOKENS].double().view(8, -1, block)
    for mode, dtype in zip(modes, (torch.float8_e5m2, torch.float8_e4m3fn), strict=True):
        with use_chip("Ascend950"):
            rows, *_, scales = (result.cpu() for result in route(x, quant_mode=mode))
        scale = blocks.abs().amax(2, True).clamp(min=least) / torch.finfo(dtype).max
        scale = scale.log2().ceil().exp2() if power else scale
        assert_near(scales.float().flatten(), scale.float().flatten(), rtol=1e-6, atol=0)
        exact = (blocks.float() / scale.float()).to(dtype)
        assert_same(rows.float(), exact.float().view(8, -1))


@pytest.mark.parametrize(
    ("mode", "options", "values", "codes", "scale"),
    [
        (6, {}, [1, -2], [0x08, 0x90], None),
        (7, {"scale": torch.tensor([2.0])}, [0.5, 1], [0x08, 0x10], None),
        (8, {}, [1, 32768], [0x08, 0x6E], [1]),
        (9, {}, [-1, 12], [0x79], [128, 0]),
        (13, {}, [-2, 14], [0x7F], [2]),
    ],
)
def test_formats_that_pytorch_lacks(mode, options, values, codes, scale):
    with use_chip("Ascend950"):
        rows, *_, scales = route(npu([values] * 4, torch.bfloat16), quant_mode=mode, **options)
    assert_same(rows, torch.tensor([codes] * 8, dtype=torch.uint8))
    assert scale is None or scales.flatten().tolist() == scale * 8


def test_mx_rows_take_their_scales_along():
    x, scale = torch.randn(4, 70).to(torch.float8_e4m3fn), torch.arange(16).byte().view(4, 2, 2)
    with use_chip("Ascend950"):
        rows, *_, scales = route(x, scale=scale)
    assert_same((rows.cpu().float(), scales), (x.float()[TOKENS], scale[TOKENS]))


def test_re_routing():
    x, scale, sources = torch.randn(6, 2), torch.rand(6), [0, 3, 4, 1, 2, 5]
    call = partial(torch_npu.npu_moe_re_routing, x.npu(), ints([[1, 0, 2], [1, 1, 1]]))
    expected = x[sources], scale[sources], ints(sources), ints([2, 1, 3])
    assert_same(call(per_token_scales=scale.npu()), expected)
    cycle = partial(torch_npu.npu_moe_re_routing, ones(3, 1), ints([[0, 1], [2, 0]]))
    assert cycle()[2].tolist() == [1, 2, 0]
    with use_chip("Ascend950"):
        assert cycle(idx_type=1)[2].tolist() == [2, 0, 1]


@each_dtype
@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(dtype, mode):
    places, experts = torch.tensor(ROWS).view(4, 2), torch.tensor(EXPERTS)
    listed = ints((places.T if mode < 2 else places).flatten().tolist())

    def formula(rows, skip1, skip2, bias, scales):
        terms = rows.view(8, 3)[places] + bias[experts]
        return skip1 + skip2 + torch.einsum("tk,tkh->th", scales, terms)

    shapes = (4, 2, 3) if mode % 2 else (8, 3), (4, 3), (4, 3), (4, 3), (4, 2)
    check_against(
        formula,
        lambda *a: torch_npu.npu_moe_finalize_routing(*a, listed, ints(EXPERTS), mode),
        *(torch.randn(shape).to(dtype) for shape in shapes),
        grad=False,
    )


@pytest.mark.parametrize(("chip", "total"), [("Ascend910B3", 3), ("Ascend950", 2)])
def test_the_bias_of_a_dropped_choice(chip, total):
    with use_chip(chip):
        y = torch_npu.npu_moe_finalize_routing(
            ones(2, 1, 1), None, None, ones(2, 1), None, ints([1, -1]), ints([[1, 0]]), 1, 2
        )
    assert y.tolist() == [[total]]


def ffn(x, weight1, weight2, activation, **options):
    return torch_npu.npu_ffn(*to_device((x, weight1, weight2)), activation, **to_device(options))


def gated(function):
    return lambda x: x[..., :3] * function(x[..., 3:])


ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "fastgelu": lambda x: x * (1.702 * x).sigmoid(),
    "reglu": gated(F.relu),
    "swiglu": gated(F.silu),
    "geglu": gated(partial(F.gelu, approximate="tanh")),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_ffn(name):
    shapes = (2, 3, 4), (4, 6), (6,), (3 if "glu" in name else 6, 4), (4,)
    x, w1, b1, w2, b2 = (torch.randn(shape).half() for shape in shapes)
    expected = ACTIVATIONS[name](x.double() @ w1.double() + b1) @ w2.double() + b2
    y = ffn(x, w1, w2, name, bias1=b1, bias2=b2, inner_precise=1)
    assert_near(y, expected.half(), rtol=2e-3, atol=1e-2)


def small_integers(*shape):
    return torch.randint(-4, 5, shape, dtype=torch.int8)


def test_ffn_with_int8_experts():
    x, sizes, owner = small_integers(3, 4), [2, 0, 1], [0, 0, 2]
    weights = small_integers(3, 4, 4), small_integers(3, 4, 4)
    scale, offset = 2 ** -torch.randint(2, (3, 4)).half(), small_integers(3, 4).half()

    def linear(x, weight):
        return torch.einsum("tk,tkn->tn", x.double(), weight[owner].double())

    factors = {f"antiquant_scale{n}": scale for n in "12"}
    factors |= {f"antiquant_offset{n}": offset for n in "12"}
    w1, w2 = ((weight + offset[:, None]) * scale[:, None] for weight in weights)
    y = ffn(x.half(), *weights, "relu", expert_tokens=sizes, **factors)
    assert_same(y, linear(linear(x, w1).relu(), w2).half())

    bias = small_integers(3, 4).int()
    hidden = ((linear(x, weights[0]) + bias[owner]) * scale[owner]).relu()
    expected = linear((hidden * 4.5 - 3).round().clamp(max=127), weights[1]) * scale[owner]
    factors = {"scale": torch.full([3], 4.5), "offset": torch.full([3], -3.0), "bias1": bias}
    for deq in (scale.float(), scale.float().view(torch.int32).long()):
        factors |= {"deq_scale1": deq, "deq_scale2": deq}
        y = ffn(x, *weights, "relu", expert_tokens_index=[*accumulate(sizes)], **factors)
        assert_same(y, expected.half())


def finalize(rows, places, bias=None, experts=None):
    return torch_npu.npu_moe_finalize_routing(rows, None, None, bias, None, ints(places), experts)


BAD_CALLS = {
    "same number of rows": lambda: route(ones(3, 2)),
    "expert_num must be from 1": lambda: route(ones(4, 2), expert_num=-1),
    "0 <= start < end": lambda: route(ones(4, 2), active_expert_range=[2, 2]),
    "at most expert_num": lambda: route(ones(4, 2), active_expert_range=[0, 5]),
    "no quant_mode 10": lambda: route(ones(4, 2), quant_mode=10),
    "must be -1, 0 or 1": lambda: route(ones(4, 2), quant_mode=13),
    "scale must be a tensor": lambda: route(ones(4, 2), quant_mode=0),
    r"shape \[4, 2\]": lambda: route(ones(4, 2), quant_mode=1, scale=torch.ones(3, 2)),
    r"shape \[4\]": lambda: route(ones(4, 2), scale=torch.ones(3)),
    "expert_capacity": lambda: route(ones(4, 2), drop_pad_mode=1, expert_capacity=5),
    "expert_idx holds 3": lambda: route(
        ones(4, 2), "quant", expert_num=3, expert_tokens_num_mode=1
    ),
    "row_idx holds 1": lambda: torch_npu.npu_moe_init_routing(
        ones(1, 2), ints([[1]]), ints([[0]]), 1
    ),
    "holds -1": lambda: torch_npu.npu_moe_compute_expert_tokens(ints([-1]), 2),
    "adds up to 3": lambda: torch_npu.npu_moe_re_routing(ones(2, 2), ints([[1, 2]])),
    "dst_row holds 2": lambda: finalize(ones(2, 2), [0, 2]),
    "source_row holds 1": lambda: finalize(ones(1, 2), [0], ones(1, 2), ints([[1]])),
    "dim 0 of expanded_x": lambda: finalize(ones(3, 2), [0, 1]),
    "no activation 'tanh'": lambda: ffn(*ones(3, 2, 2), "tanh"),
    "inner_precise=1": lambda: ffn(ones(2, 2), ones(2, 4), ones(2, 2), "swiglu"),
    "matrix of 3 rows": lambda: ffn(ones(2, 2), ones(2, 3), ones(2, 2), "relu"),
    "covers 1 rows": lambda: ffn(ones(2, 2), *ones(2, 1, 2, 2), "relu", expert_tokens=[1]),
    "each of 2 experts": lambda: ffn(ones(2, 2), *ones(2, 1, 2, 2), "relu", expert_tokens=[1, 1]),
    "float32 for bfloat16": lambda: ffn(*ones(3, 2, 2), "relu", bias1=torch.ones(2)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(message):
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message]()
