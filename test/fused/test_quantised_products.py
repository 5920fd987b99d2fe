"""Matrix products of quantised operands, alone and in groups."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from support import assert_same
from support.quantised import (
    E4M3,
    E5M2,
    E8M0,
    FP4,
    assert_quantised_rows,
    assert_rounded,
    assert_whole,
    encoded,
    integers,
    mx_rounded,
    mx_values,
    on_chip,
    packed,
    random_mx,
    run,
    scales,
    spread,
)

on_a2, on_950, on_310p = on_chip("A2"), on_chip("950"), on_chip("310P3")
HALF, FLOAT = {"output_dtype": torch.float16}, {"output_dtype": torch.float32}

# Three experts, of which the second has no rows.
COUNTS, EXPERTS = torch.tensor([2, 0, 3]), [0, 0, 2, 2, 2]


def by_expert(x, weights):
    return torch.einsum("mk,mkn->mn", x.double(), weights.double()[EXPERTS])


def grouped(x, weight, **options):
    options = {k: [v] if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    usual = {"group_list": [COUNTS], "group_list_type": 1, "group_type": 0, "split_item": 2}
    options = usual | options
    options["group_list"] = options["group_list"][0]
    return run("npu_grouped_matmul", [x], weight if type(weight) is list else [weight], **options)[
        0
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_int4(on_a2, transposed):
    x, weight, scale, rows = integers(3, 16, bits=4), integers(16, 8, bits=4), scales(8), scales(3)
    stored = packed(weight.T).T if transposed else packed(weight)
    result = run("npu_quant_matmul", packed(x), stored, scale, pertoken_scale=rows, **HALF)
    assert_rounded(result, x.double() @ weight.double() * scale * rows[:, None])


def test_int4_with_offsets_by_group(on_a2):
    x, weight = integers(3, 512, bits=4), integers(512, 8, bits=4)
    scale, offset, rows = scales(2, 8), integers(2, 8, bits=3).half(), scales(3, 1)
    options = {"offset": offset, "pertoken_scale": rows, "group_sizes": [0, 0, 256], **HALF}
    result = run("npu_quant_matmul", packed(x), packed(weight), scale, **options)
    restored = (weight - spread(offset, 0, 256, 512)) * spread(scale, 0, 256, 512)
    assert_rounded(result, x.double() @ restored * rows)


def test_int8_by_int4(on_a2):
    x, weights = integers(5, 512), integers(3, 512, 8, bits=4)
    scale, offset, rows = scales(3, 2, 8), scales(3, 2, 8), scales(5, 1)
    restored = weights * spread(scale, 1, 256, 512)
    assist, stored = 8 * restored.sum(1).float(), packed(weights)
    options = {"offset": assist[0], "pertoken_scale": rows, "group_sizes": [0, 0, 256], **HALF}
    result = run("npu_quant_matmul", x, stored[0], encoded(scale[0]), **options)
    assert_rounded(result, x.double() @ restored[0] * rows)
    options = {"scale": encoded(scale), "bias": assist, "per_token_scale": rows, **HALF}
    assert_rounded(grouped(x, stored, **options), by_expert(x, restored) * rows)
    shifted = restored + spread(offset, 1, 256, 512)
    assert_rounded(grouped(x, stored, offset=offset, **options), by_expert(x, shifted) * rows)


def test_a_weight_in_fractal_nz(on_950):
    x, weight, scale = integers(3, 32), integers(32, 32), scales(32).half()
    tiled, sums = torch_npu.npu_format_cast(weight.npu(), 29), x.double() @ weight.double()
    assert torch_npu.get_npu_format(tiled) == 29
    result = torch_npu.npu_quant_matmul(x.npu(), tiled, scale.float().npu(), **HALF)
    assert_rounded(result.cpu(), sums * scale)
    result = torch_npu.npu_weight_quant_batchmatmul(x.half().npu(), tiled, scale.npu())
    assert_rounded(result.cpu(), x.double() @ (weight * scale).double())


def test_long_integer_sums_are_exact(on_a2):
    x = torch.full((1, 2001), 127, dtype=torch.int8)
    sums = run("npu_quant_matmul", x, x.T, scales(1), output_dtype=torch.int32)
    assert sums.item() == 2001 * 127**2


def test_an_encoded_scale_may_round_to_even(on_a2):
    scale = 1 + torch.tensor([1, 3, 1.5]) * 2**-11
    wanted = encoded(1 + torch.tensor([0, 2, 1]) * 2**-10) | 1 << 46
    assert_same(run("npu_trans_quant_param", scale, None, 1), wanted)


def test_fp8(on_950):
    x, weight, bias = torch.randn(3, 130).to(E4M3), torch.randn(130, 130).to(E5M2), torch.randn(130)
    scale, sums = scales(130), x.double() @ weight.double()
    assert_rounded(
        run("npu_quant_matmul", x, weight, scale, bias=bias, **FLOAT), (sums + bias) * scale
    )
    options = {"pertoken_scale": scales(1), "bias": bias, **FLOAT}
    wanted = sums * scale * options["pertoken_scale"] + bias
    assert_rounded(run("npu_quant_matmul", x, weight, scale, **options), wanted)

    rows, tiles = scales(3, 2), scales(2, 2)
    options = {"pertoken_scale": rows, "group_sizes": [1, 128, 128], **FLOAT}
    restored = weight.double() * spread(spread(tiles, 0, 128, 130), 1, 128, 130)
    wanted = x.double() * spread(rows, 1, 128, 130) @ restored
    assert_rounded(run("npu_quant_matmul", x, weight, tiles, **options), wanted)
    options = {"scale": tiles[None], "per_token_scale": rows, "group_list": torch.tensor([3])}
    assert_rounded(grouped(x, weight[None], **options, **FLOAT), wanted)


@pytest.mark.parametrize(("left", "right"), [(E4M3, E5M2), (FP4, FP4), (E4M3, FP4)], ids=str)
def test_mx(on_950, left, right):
    x, rows, exact_x = random_mx(5, 96, left)
    weights, scale, exact = (
        t.unflatten(0, (3, 4)).transpose(1, 2) for t in random_mx(12, 96, right)
    )
    left, right = (FP4 if dtype == FP4 else None for dtype in (left, right))
    options = {"x1_dtype": left, "x2_dtype": right, "pertoken_scale_dtype": E8M0}
    options |= {"scale_dtype": E8M0, "pertoken_scale": rows, "group_sizes": [1, 1, 32], **FLOAT}
    assert_rounded(run("npu_quant_matmul", x, weights[0], scale[0], **options), exact_x @ exact[0])
    options = {"x_dtype": left, "weight_dtype": right, "per_token_scale_dtype": E8M0, **FLOAT}
    options |= (
        {"scale": scale, "scale_dtype": E8M0} if left == right else {"antiquant_scale": scale}
    )
    assert_rounded(grouped(x, weights, per_token_scale=rows, **options), by_expert(exact_x, exact))


def test_a_scale_must_be_transposed_with_its_operand(on_950):
    x, scale, _ = random_mx(4, 128)
    options = {"pertoken_scale": scale, "scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, **HALF}
    with pytest.raises(RuntimeError, match="transpose are not same"):
        run("npu_quant_matmul", x, x.T, scale.transpose(0, 1).contiguous(), **options)


def test_mx_in_two_levels(on_950):
    (x, fine_x, exact_x), (weight, fine, exact) = random_mx(3, 576, FP4), random_mx(4, 576, FP4)
    rows, columns = scales(3, 2), scales(2, 4)
    result = run("npu_dual_level_quant_matmul", x, weight, rows, columns, fine_x, fine)
    wanted = exact_x * spread(rows, 1, 512, 576) @ (exact.T * spread(columns, 0, 512, 576))
    assert_rounded(result, wanted)


def test_transposed_batches(on_950):
    x, rows, exact_x = (t.unflatten(0, (3, 2)) for t in random_mx(6, 64))
    weight, scale, exact = (t.unflatten(0, (2, 4)) for t in random_mx(8, 64))
    options = {"x1_scale": rows, "x2_scale": scale, "perm_x2": [0, 2, 1]}
    result = run("npu_transpose_quant_batchmatmul", x, weight, torch.bfloat16, **options)
    assert_rounded(result, torch.einsum("mbk,bnk->mbn", exact_x, exact))


def test_a_scale_for_each_group(on_950):
    x, weights = torch.randn(5, 8).to(E4M3), torch.randn(3, 8, 4).to(E4M3)
    left, right = scales(2, 3, 1)
    result = grouped(x, weights, scale=right, per_token_scale=left, **FLOAT)
    assert_rounded(result, by_expert(x, weights) * (left * right)[EXPERTS])


def test_summed_batches(on_a2):
    x, weight, rows, scale = integers(2, 3, 8), integers(2, 8, 4), scales(2, 3), scales(4)
    result = run("npu_quant_matmul_reduce_sum", x, weight, x1_scale=rows, x2_scale=scale.bfloat16())
    assert_rounded(result, (x.double() @ weight.double() * scale * rows[..., None]).sum(0))


def test_experts_that_quantise_their_input(on_310p):
    codes, weights, scale = integers(5, 16).clamp(min=-127), integers(3, 16, 16), scales(3, 16)
    codes[:, 0] = 127
    x = (codes * 2.0 ** -torch.arange(5, 10)[:, None]).half()
    result = run("npu_quant_grouped_matmul_dequant", x, weights, scale, COUNTS.cumsum(0))
    assert_rounded(result, by_expert(x, weights.mT) * scale[EXPERTS])


def test_matmul_gelu(on_a2):
    x, weight, rows, scale = integers(3, 8), integers(8, 4), scales(3), scales(4)
    wanted = F.gelu(x.double() @ weight.double() * scale * rows[:, None])
    assert_rounded(run("npu_quant_matmul_gelu", x, weight, rows, scale), wanted)


@pytest.mark.parametrize(("bits", "group"), [(8, 0), (4, 32)])
def test_quantised_weights(on_a2, bits, group):
    x, weights, bias = torch.randn(5, 64).half(), integers(3, 64, 8, bits=bits), scales(3, 8).half()
    shape = (3, 2 if group else 1, 8)
    scale, offset = scales(*shape).half(), integers(*shape, bits=3).half()
    restored = (weights + spread(offset, 1, group or 64, 64)) * spread(scale, 1, group or 64, 64)
    restored, stored = restored.half().double(), packed(weights) if bits == 4 else weights
    arguments, name = (x, stored[0], scale[0], offset[0]), "npu_weight_quant_batchmatmul"
    wanted = x.double() @ restored[0] + bias[0]
    assert_rounded(run(name, *arguments, None, None, bias[0], group), wanted)
    again = torch.tensor([0.5]), torch.tensor([3.0])
    assert_whole(run(name, *arguments, *again, bias[0], group), wanted / 2 + 3)
    options = {"antiquant_scale": scale.squeeze(1), "antiquant_offset": offset.squeeze(1)}
    result = grouped(x, stored, bias=bias, **options)
    assert_rounded(result, by_expert(x, restored) + bias[EXPERTS])


def test_grouped_int8(on_a2):
    x, weights, bias = integers(6, 8), integers(3, 8, 4), integers(3, 4).int()
    scale, rows = scales(3, 4), scales(6)
    sums = by_expert(x[:5], weights) + bias[EXPERTS]
    assert_same(grouped(x, weights, bias=bias, output_dtype=torch.int32)[:5], sums.int())
    result = grouped(x, weights, bias=bias, scale=encoded(scale / 8))
    assert_whole(result[:5], sums * scale[EXPERTS] / 8)
    wanted = sums * scale[EXPERTS] * rows[:5, None]
    options = {"per_token_scale": rows, **HALF}
    listed = grouped(x, list(weights), bias=list(bias), scale=list(scale), **options)
    assert_rounded(listed[:5], wanted)
    options |= {"bias": bias, "scale": scale}
    pairs = torch.tensor([[0, 2], [2, 3], [1, 0]])
    assert_same(grouped(x, weights, group_list=pairs, group_list_type=2, **options), listed)
    for kind, function in {
        1: F.relu,
        2: lambda y: F.gelu(y, approximate="tanh"),
        4: lambda y: y * (1.702 * y).sigmoid(),
        5: F.silu,
    }.items():
        assert_rounded(grouped(x, weights, act_type=kind, **options)[:5], function(wanted))


def test_weight_gradients(on_a2):
    x, grad, total = torch.randn(5, 4).half(), torch.randn(5, 3).half(), torch.randn(3, 4, 3)
    parts = zip(x.double().split([2, 0, 3]), grad.double().split([2, 0, 3]), strict=True)
    wanted = total + torch.stack([a.T @ b for a, b in parts])
    arguments, on_card = (x, grad, COUNTS.cumsum(0)), total.npu().flatten(0, 1)
    assert_rounded(run("npu_grouped_matmul_add", total, *arguments), wanted)
    torch_npu.npu_grouped_matmul_add_(on_card, *(t.npu() for t in arguments))
    assert_rounded(on_card.cpu(), wanted.flatten(0, 1))


def test_mx_weight_gradients(on_950):
    x, grad, ends = torch.randn(70, 4).half(), torch.randn(70, 3).half(), torch.tensor([3, 3, 70])
    (left, rows), (right, scale) = (
        run("npu_grouped_dynamic_mx_quant", t, ends.int()) for t in (x, grad)
    )
    products = [
        mx_rounded(x[part], E5M2, 0).T @ mx_rounded(grad[part], E5M2, 0)
        for part in (slice(3), slice(3, 70))
    ]
    wanted = torch.stack([products[0], torch.zeros(4, 3), products[1]])
    left, rows, total = left.T, rows.transpose(0, 1), torch.randn(3, 4, 3)
    options = {"scale": scale, "per_token_scale": rows, "group_list": ends, "group_list_type": 0}
    assert_rounded(grouped(left, right, group_type=2, **options, **FLOAT), wanted)
    result = run("npu_add_quant_gmm_", total, left, right, scale, ends, x1_scale=rows)
    assert_rounded(result, total + wanted)
    last = (left[:, 3:], right[3:], scale[2:])
    assert_rounded(
        run("npu_add_quant_matmul_", total[2], *last, x1_scale=rows[:, 2:]), result[2].double()
    )


def swiglu(x):
    gate, other = x.chunk(2, 1)
    return F.silu(gate) * other


def test_grouped_swiglu(on_a2):
    x, weights, scale, rows = integers(5, 32), integers(3, 32, 64), scales(3, 64), scales(5) / 8
    wanted, ends = swiglu(by_expert(x, weights) * scale[EXPERTS] * rows[:, None]), COUNTS.cumsum(0)
    tiles = weights.view(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    results = run("npu_grouped_matmul_swiglu_quant", x, tiles, ends, scale, rows)
    assert_quantised_rows(*results[:2], wanted)
    smooth = scales(3, 32)
    results = run(
        "npu_grouped_matmul_swiglu_quant_v2", x, [weights], [scale], rows, ends, smooth_scale=smooth
    )
    assert_quantised_rows(*results, wanted * smooth[EXPERTS])


def test_grouped_swiglu_in_mx(on_950):
    x, rows, exact_x = random_mx(5, 64)
    weights, scale, exact = (t.unflatten(0, (3, 8)).transpose(1, 2) for t in random_mx(24, 64))
    options = {"weight_scale_dtype": E8M0, "x_scale_dtype": E8M0, "quant_dtype": E4M3}
    options |= {"dequant_mode": 2, "quant_mode": 2, "group_list_type": 1}
    stored, result_scale = run(
        "npu_grouped_matmul_swiglu_quant_v2", x, [weights], [scale], rows - 3, COUNTS, **options
    )
    assert result_scale.dtype == torch.float8_e8m0fnu
    wanted = swiglu(by_expert(exact_x / 8, exact)).float()
    assert_same(mx_values(stored, result_scale), mx_rounded(wanted, E4M3))


def routed(tokens, **options):
    options |= {"row_index": torch.tensor(tokens), "output_bs": 3}
    name = "npu_grouped_matmul_finalize_routing"
    return run(name, X, WEIGHTS, COUNTS, scale=SCALE, pertoken_scale=ROWS, **options)


X, WEIGHTS = torch.arange(-20, 20).view(5, 8).char(), torch.arange(96).view(3, 8, 4).char()
SCALE, ROWS = torch.arange(1, 13).view(3, 4) / 64, torch.arange(1, 6) / 8


def test_finalize_routing(on_a2):
    tokens, logit, shared = [2, 0, 0, 1, 2], torch.rand(5), torch.randn(2, 4).bfloat16()
    rows = by_expert(X, WEIGHTS) * SCALE[EXPERTS] * (ROWS * logit.double())[:, None]
    wanted = F.one_hot(torch.tensor(tokens)).T.double() @ rows
    wanted[1:] += shared / 2
    options = {"shared_input": shared, "shared_input_weight": 0.5, "shared_input_offset": 1}
    assert_rounded(routed(tokens, logit=logit, **options), wanted)


def scaled(**options):
    return grouped(X, WEIGHTS, **{"scale": SCALE, **HALF} | options)


BAD_CALLS = [
    ("row_index holds 3", lambda: routed([0, 1, 2, 3, 0])),
    ("row_index holds -1", lambda: routed([0, 1, 2, -1, 0])),
    ("does not fit", lambda: routed([0] * 5, shared_input=SCALE, shared_input_offset=1)),
    ("more than 5", lambda: scaled(group_list=torch.tensor([2, 2, 2]))),
    ("2 groups and 3 weights", lambda: scaled(group_list=torch.tensor([2, 2]))),
    ("holds 3", lambda: scaled(group_list=torch.tensor([[3, 1]] * 3), group_list_type=2)),
    ("3 groups, but scale", lambda: scaled(scale=SCALE[:2])),
    ("scale must have", lambda: scaled(scale=SCALE[:, :3])),
    ("per_token_scale must have", lambda: scaled(per_token_scale=ROWS[:4])),
    ("bias must have", lambda: scaled(bias=SCALE[:, :3].int())),
    ("number of experts", lambda: grouped(X, WEIGHTS[:0], scale=SCALE)),
    ("needs scale", lambda: scaled(scale=None)),
    ("act_type must", lambda: scaled(act_type=3)),
    ("not simulated", lambda: scaled(activation_input=ROWS)),
    ("needs antiquant_scale", lambda: grouped(X.half(), WEIGHTS)),
    ("integer operands", lambda: run("npu_quant_matmul", X, WEIGHTS, SCALE[0], **FLOAT)),
    ("three elements", lambda: run("npu_quant_matmul", X, WEIGHTS, SCALE[0], group_sizes=[1])),
    ("expected x1", lambda: run("npu_quant_matmul", X.int(), WEIGHTS[0].int(), SCALE[0])),
    ("must have one", lambda: run("npu_weight_quant_batchmatmul", X.half(), X.T, SCALE.half())),
    (
        "input must be float32",
        lambda: run("npu_grouped_matmul_add_", SCALE, X.half(), X.half(), COUNTS.cumsum(0)),
    ),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS)
def test_a_bad_call_names_its_fault(on_a2, message, call):
    with pytest.raises(RuntimeError, match=message):
        call()
