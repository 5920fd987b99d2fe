"""Norms, rotary embedding, gates, MoE routing, grouped matmul and casts."""

import math

import pytest
import torch
import torch_npu

from support import assert_near, assert_same, npu
from support.fused import check_against, each_dtype
from torch_npu_sim import use_chip


def randn(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def rms_norm(x, gamma):
    rstd = 1 / (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + 1e-3).sqrt()
    return x * rstd * gamma, rstd


@each_dtype
@pytest.mark.parametrize("gamma_shape", [(8,), (3, 8)])
def test_rms_norm(dtype, gamma_shape):
    x, other, gamma = randn(dtype, (2, 3, 8), (2, 3, 8), gamma_shape)
    _, rstd = check_against(rms_norm, lambda *a: torch_npu.npu_rms_norm(*a, epsilon=1e-3), x, gamma)
    assert rstd.dtype == torch.float32
    check_against(
        lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
        lambda *a: torch.ops.npu.npu_add_rms_norm(*a, 1e-3),
        *(x, other, gamma),
        grad=False,
    )


@each_dtype
@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(dtype, mode):
    turn = torch.zeros(8, 8, dtype=torch.float64)
    for i in range(4):
        a, b = (i, i + 4) if mode == "half" else (2 * i, 2 * i + 1)
        turn[b, a], turn[a, b] = -1, 1
    inputs = randn(dtype, (2, 3, 5, 8), (1, 1, 5, 8), (1, 1, 5, 8))

    def formula(x, cos, sin):
        return x * cos + x @ turn * sin

    check_against(formula, lambda *a: torch_npu.npu_rotary_mul(*a, mode), *inputs)
    matrix = turn.to("npu", dtype)
    check_against(formula, lambda *a: torch_npu.npu_rotary_mul(*a, rotate=matrix), *inputs)


@each_dtype
def test_rotary_modes_of_the_950(dtype):
    def quarter(x, cos, sin):
        a, b, c, d = x.chunk(4, -1)
        return x * cos + torch.cat([-b, a, -d, c], -1) * sin

    def interleave_half(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin

    inputs = randn(dtype, (2, 3, 5, 8), (1, 1, 5, 8), (1, 1, 5, 8))
    check_against(quarter, lambda *a: torch_npu.npu_rotary_mul(*a, "quarter"), *inputs)
    check_against(
        interleave_half, lambda *a: torch_npu.npu_rotary_mul(*a, "interleave-half"), *inputs
    )


def gelu(x, approximate):
    if approximate:
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + torch.erf(x / math.sqrt(2)))


@each_dtype
@pytest.mark.parametrize("dim", [0, -1])
def test_swiglu(dtype, dim):
    def formula(x):
        a, b = x.chunk(2, dim)
        return a / (1 + torch.exp(-a)) * b

    check_against(formula, lambda x: torch_npu.npu_swiglu(x, dim=dim), *randn(dtype, (4, 6)))


@each_dtype
@pytest.mark.parametrize(("approximate", "left"), [(1, False), (0, False), (1, True)])
def test_geglu(dtype, approximate, left):
    def formula(x):
        value, gate = x.chunk(2, -1)[:: -1 if left else 1]
        return value * gelu(gate, approximate), gelu(gate, approximate)

    check_against(
        formula, lambda x: torch_npu.npu_geglu(x, -1, approximate, left), *randn(dtype, (4, 6))
    )


@each_dtype
@pytest.mark.parametrize("kept", [None, 4])
def test_moe_round_trip(dtype, kept):
    experts = [[2, 0], [1, 2], [0, 1]]
    order = sorted(range(6), key=lambda slot: experts[slot // 2][slot % 2])
    places = [order.index(slot) for slot in range(6)]
    _, sorted_indices = check_against(
        lambda tokens: tokens[[slot // 2 for slot in order[:kept]]],
        lambda tokens: torch_npu.npu_moe_token_permute(tokens, npu(experts, torch.int32), kept),
        *randn(dtype, (3, 5)),
    )
    assert_same(sorted_indices, torch.tensor(places, dtype=torch.int32))

    def combine(rows, probs):
        slots = [[k for k in range(2) if places[2 * t + k] < len(rows)] for t in range(3)]
        return torch.stack(
            [sum(probs[t, k] * rows[places[2 * t + k]] for k in slots[t]) for t in range(3)]
        )

    unpermute = torch_npu.npu_moe_token_unpermute
    check_against(
        combine,
        lambda rows, probs: unpermute(rows, sorted_indices, probs),
        *randn(dtype, (kept or 6, 5), (3, 2)),
    )
    check_against(
        lambda rows: rows[places],
        lambda rows: unpermute(rows, sorted_indices),
        *randn(dtype, (6, 5)),
    )


def test_moe_permutes_int8_tokens():
    tokens, experts = npu([[1], [2], [3]], torch.int8), npu([2, 0, 1], torch.int32)
    assert torch_npu.npu_moe_token_permute(tokens, experts)[0].tolist() == [[2], [3], [1]]


@each_dtype
def test_grouped_matmul(dtype):
    x, weights, biases, single = randn(dtype, (6, 4), (3, 4, 5), (3, 5), (4, 5))
    grouped = torch_npu.npu_grouped_matmul

    def by_rows(x, weights, biases):
        return [
            rows @ w + b for rows, w, b in zip(x.split([2, 0, 4]), weights, biases, strict=True)
        ]

    for groups, kind in (
        (npu([2, 2, 6], torch.int64), 0),
        (npu([2, 0, 4], torch.int64), 1),
        ([2, 2, 6], 0),
    ):
        options = {"group_list": groups, "group_list_type": kind, "group_type": 0, "split_item": 2}
        check_against(
            lambda *a: torch.cat(by_rows(*a)),
            lambda x, w, b, options=options: grouped([x], [w], bias=[b], **options),
            *(x, weights, biases),
            grad=False,
        )
    check_against(
        by_rows,
        lambda x, w, b: grouped(x.split([2, 0, 4]), w.unbind(), bias=b.unbind(), group_type=-1),
        *(x, weights, biases),
        grad=False,
    )
    check_against(
        lambda x, w: torch.stack([x[:, :1] @ w[:1], x[:, 1:] @ w[1:]]),
        lambda x, w: grouped(
            [x], [w], group_list=npu([1, 4], torch.int64), group_type=2, split_item=3
        ),
        *(x, single),
        grad=False,
    )


def test_dtype_cast():
    x = torch.randn(4, 16).npu().requires_grad_()
    assert_same(torch_npu.npu_dtype_cast(x, torch.float16), x.half())


@use_chip("Ascend310P3")
def test_only_outputs_saturate():
    # The squares pass 65504, but inside the op.
    assert torch_npu.npu_rms_norm(npu([[1000, -1000]]), npu([1, 1]))[0].tolist() == [[1, -1]]
    assert not torch.npu.get_npu_overflow_flag()
    x = npu([[1000, 1000]]).requires_grad_()
    y = torch_npu.npu_swiglu(x)
    assert (y.item(), torch.npu.get_npu_overflow_flag()) == (65504, True)
    assert torch.autograd.grad(y, x, npu([[100]]))[0].tolist() == [[65504, 65504]]


def test_compiled_fused_ops():
    def block(x, gamma):
        y = torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x, gamma)[0])
        y = torch_npu.npu_rotary_mul(y, y.cos(), y.sin())
        y = torch_npu.npu_fusion_attention(y, y, y, 2, "BSH")[0].flatten(0, 1)
        return torch_npu.npu_moe_token_unpermute(*torch_npu.npu_moe_token_permute(y, y.argmax(1)))

    compiled = torch.compile(block, backend="aot_eager")
    for length in (3, 5, 6):
        inputs = [t.npu().requires_grad_() for t in randn(torch.float32, (2, length, 8), (8,))]
        outputs = [run(*inputs) for run in (block, compiled)]
        assert_same(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in outputs))


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).npu()


@pytest.mark.parametrize("chip", ["A2", "950"])
def test_calls_that_only_a_manual_forbids(chip):
    with use_chip(chip):
        assert torch_npu.npu_rms_norm(3 * ones(4), ones(4))[0].tolist() == [1] * 4
        x, factor = ones(1000, 1, 1, 896, dtype=torch.bfloat16), ones(1, 1, 1, 896).float()
        assert_same(torch_npu.npu_rotary_mul(x, 3 * factor, 0 * factor), 3 * x)
        # vllm-project/vllm-ascend#10579
        places, probs = npu([0, -1, 1, -1], torch.int32), npu([[1, 5], [2, 5]])
        assert torch_npu.npu_moe_token_unpermute(ones(4, 1), places, probs).tolist() == [[1], [2]]


def rotary(x_shape, r_shape, mode="half"):
    return lambda: torch_npu.npu_rotary_mul(
        ones(*x_shape), *[ones(*r_shape, x_shape[-1])] * 2, mode
    )


def grouped(dtype=torch.float16, bias=None, **options):
    def call():
        x, weight, groups = (
            ones(2, 2, dtype=dtype),
            ones(1, 2, 2, dtype=dtype),
            npu([2], torch.long),
        )
        biases = bias and [ones(1, 2, dtype=bias)]
        arguments = {"group_list": groups, "group_type": 0, "split_item": 2, **options}
        return torch_npu.npu_grouped_matmul([x], [weight], bias=biases, **arguments)[0]

    return call


@pytest.mark.parametrize(
    ("chip", "refused", "near_miss", "phrase"),
    [
        ("A2", rotary((2, 2, 280, 8), (1, 1, 280)), rotary((2, 2, 281, 8), (1, 1, 281)), "BNSD"),
        (
            "A3",
            rotary((3, 3, 1, 96), (3, 3, 1), "interleave"),
            rotary((3, 3, 1, 96), (1, 3, 1), "interleave"),
            "not supported",
        ),
        (
            "310P3",
            rotary((1, 1, 2, 8), (1, 1, 2), "interleave"),
            rotary((1, 1, 2, 8), (1, 1, 2)),
            "with half",
        ),
        ("A5", grouped(group_type=None), grouped(), "Requires manual passing group_type"),
        (
            "A2",
            grouped(torch.bfloat16, torch.bfloat16),
            grouped(torch.bfloat16, torch.float32),
            "bias dtype",
        ),
        ("A2", grouped(bias=torch.float32), grouped(bias=torch.float16), "bias dtype"),
        ("310P3", grouped(torch.float32), grouped(), "Only float16"),
        ("310P3", grouped(split_item=0), grouped(split_item=3), "must each be one tensor"),
    ],
)
def test_limits_of_one_chip(chip, refused, near_miss, phrase):
    """From the tiling and aclnn checks of these ops in hicann/ops-transformer."""
    with use_chip(chip):
        assert near_miss().isfinite().all()
        with pytest.raises(RuntimeError, match=phrase):
            refused()
    with use_chip(chip, strict=False):
        assert refused().isfinite().all()


def test_which_chips_have_a_kernel():
    """From each op's *_def.cpp in hicann/ops-nn and ops-transformer."""
    x, ids = ones(2, 2, 4), npu([0, 1], torch.int32)
    calls = {
        "rms_norm": lambda: torch_npu.npu_rms_norm(x, x[0, 0]),
        "add_rms_norm": lambda: torch_npu.npu_add_rms_norm(x, x, x[0, 0]),
        "swiglu": lambda: torch_npu.npu_swiglu(x),
        "geglu": lambda: torch_npu.npu_geglu(x),
        "grouped_matmul": grouped(),
        "unpermute": lambda: torch_npu.npu_moe_token_unpermute(x[0], ids),
        "permute": lambda: torch_npu.npu_moe_token_permute(x[0], ids),
        # vllm-project/vllm-ascend#7518
        "fusion_attention": lambda: torch_npu.npu_fusion_attention(x, x, x, 2, "BSH"),
    }
    for chip, count in {"910A": 1, "310B1": 1, "310P3": 6, "A2": 8, "A3": 8, "A5": 8}.items():
        with use_chip(chip):
            for call in list(calls.values())[:count]:
                assert call()[0].isfinite().all()
            for call in list(calls.values())[count:]:
                with pytest.raises(RuntimeError, match="has no kernel"):
                    call()


def test_rms_norm_backward_takes_rstd():
    x, gamma, dy = randn(torch.float32, (1, 8), (8,), (1, 8))
    y, rstd = rms_norm(x.requires_grad_(), gamma.requires_grad_())
    grads = torch_npu.npu_rms_norm_backward(*(t.detach().npu() for t in (dy, x, gamma, rstd)))
    assert_near(grads, torch.autograd.grad(y, (x, gamma), dy))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        # huggingface/diffusers#14288 and vllm-project/vllm-omni#4992
        (lambda: torch_npu.npu_rms_norm(ones(2, 4), None), "gamma"),
        (lambda: torch_npu.npu_rms_norm(torch.ones(2, 4), torch.ones(4)), "'CPU' backend"),
        (lambda: torch_npu.npu_rms_norm(ones(2, 4), ones(2)), "end of the input's"),
        (lambda: torch_npu.npu_add_rms_norm(ones(0, 4), ones(0, 4), ones(4)), "empty"),
        (lambda: torch_npu.npu_swiglu(ones(2, 3)), "even size"),
        (lambda: torch_npu.npu_swiglu(ones(2, 4, dtype=torch.float64)), "float16, bfloat16 or"),
        (lambda: torch_npu.npu_geglu(ones(2, 4), approximate=2), "approximate"),
        (lambda: torch_npu.npu_rotary_mul(*[ones(2, 4)] * 3), "3 or 4 dimensions"),
        (lambda: torch_npu.npu_rotary_mul(*[ones(1, 2, 4)] * 3, "quarter"), "rotary_mode"),
        (lambda: torch_npu.npu_rotary_mul(*[ones(1, 2, 898)] * 3), "at most 896"),
        (
            # modelscope/ms-swift#9329
            lambda: torch_npu.npu_rotary_mul(ones(4, 16, 2, 128), *[ones(1, 1, 2, 128)] * 2),
            "BNSD",
        ),
        (
            lambda: torch_npu.npu_moe_token_permute(
                ones(2, 4), ones(2, dtype=torch.int32), 0, True
            ),
            "padded",
        ),
        (
            lambda: torch_npu.npu_moe_token_unpermute(ones(2, 4), npu([0, 5], torch.int32)),
            "out of range",
        ),
        (
            lambda: torch_npu.npu_grouped_matmul(
                [ones(2, 2)], [ones(2, 2)], scale=[ones(2)], group_type=-1
            ),
            "with these scales",
        ),
        (
            lambda: torch_npu.npu_grouped_matmul([ones(2, 2)], [ones(1, 2, 2)], group_list=[3]),
            "more than 2",
        ),
        (lambda: torch_npu.npu_dtype_cast(torch.ones(2), torch.half), "NPU tensor"),
        (
            lambda: (
                torch_npu.npu_add_rms_norm(*[ones(2, 2).requires_grad_()] * 2, ones(2))[0]
                .sum()
                .backward()
            ),
            "not implemented",
        ),
    ],
)
def test_bad_calls(call, message):
    with use_chip("A2"), pytest.raises((RuntimeError, IndexError), match=message):
        call()
