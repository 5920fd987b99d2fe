"""The ops that make quantised tensors, alone or after a norm or an activation."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from support import assert_near, assert_same
from support.quantised import (
    E4M3,
    E5M2,
    FP4,
    FP4_VALUES,
    assert_quantised_rows,
    assert_rounded,
    assert_whole,
    int4_values,
    integers,
    mx_rounded,
    mx_values,
    nearest,
    on_chip,
    packed,
    run,
    scales,
    spread,
    unpacked,
)
from torch_npu_sim import use_chip

chip = on_chip("950")
pytestmark = pytest.mark.usefixtures("chip")
HIF8 = torch_npu.hifloat8


def randn(*shape):
    return torch.randn(shape).half()


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_hifloat8():
    """The values are those of table 1 in arxiv.org/abs/2409.16626."""
    codes = torch.arange(256).byte()
    values = run("npu_dtype_cast", codes, torch.float32, HIF8)
    exponents = values[values.isfinite() & (values > 0)].log2().floor()
    per_exponent = [(exponents == e).sum().item() for e in range(-22, 16)]
    assert per_exponent == [1] * 7 + [2] * 8 + [4] * 4 + [8] * 7 + [4] * 4 + [2] * 7 + [1]
    assert_same(values[[0, 8, 0x6F, 0x80]], torch.tensor([0, 1, torch.inf, torch.nan]))
    assert_same(run("npu_dtype_cast", values, HIF8), codes)
    between = run("npu_dtype_cast", torch.tensor([1.0625, -1.06, 40959, -40960]), HIF8)
    assert values[between.long()].tolist() == [1.125, -1, 32768, -torch.inf]


def test_casts_of_four_bits():
    x = torch.arange(-28, 28).bfloat16() / 4
    stored = run("npu_dtype_cast", x, FP4)
    assert_same(FP4_VALUES[unpacked(stored)], nearest(x.double(), FP4))
    assert_same(run("npu_dtype_cast", stored, torch.bfloat16, FP4), nearest(x, FP4).bfloat16())
    whole = integers(2, 6, bits=4)
    assert_same(run("npu_dtype_cast", whole.int(), torch_npu.int4), packed(whole, torch.uint8))


def test_a_format_cast_takes_the_vendors_dtypes():
    weight = torch.ones(32, 16, dtype=torch.uint8).npu()
    cast = torch_npu.npu_format_cast(weight, 29, customize_dtype=FP4, input_dtype=FP4)
    assert_same(cast, weight)
    torch_npu.npu_format_cast_(weight, 29, customize_dtype=E4M3, input_dtype=FP4)
    assert [torch_npu.get_npu_format(x) for x in (cast, weight)] == [29, 51]


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_quantize_to_fp8(dtype):
    x, scale = randn(3, 8) * 1000, 2.0 ** -torch.arange(8)
    result = run("npu_quantize", x, scale, None, dtype)
    assert_same(result.double(), nearest(x.double() / scale, dtype))
    assert_same(
        run("npu_anti_quant", result, scale, dst_dtype=torch.bfloat16),
        (result.double() * scale).bfloat16(),
    )


def test_int4_weights():
    weight, scale, offset = integers(3, 16, bits=4), scales(16), scales(16)
    stored = run("npu_convert_weight_to_int4pack", weight.int(), 1)
    assert_same(stored, packed(weight))
    restored = run("npu_anti_quant", stored, scale, offset=offset)
    assert_rounded(restored, (weight + offset.double()) * scale)


@pytest.mark.parametrize(("mode", "axes"), [("perchannel", [0]), ("pertensor", [0, 1])])
def test_dynamic_quant_modes(mode, axes):
    x = randn(4, 8)
    codes, scale = run("npu_dynamic_quant", x, quant_mode=mode)
    wanted = x.double().abs().amax(axes).reshape(-1) / 127
    assert_rounded(scale, wanted)
    assert_whole(codes, x / wanted)


def test_asymmetric():
    x = randn(4, 8).double()
    codes, scale, offset = run("npu_dynamic_quant_asymmetric", x.half())
    wanted = (x.amax(1) - x.amin(1)) / 255
    assert_rounded(scale, wanted)
    assert_rounded(offset, 127 - x.amax(1) / wanted)
    assert_whole(codes, (x - x.amax(1, keepdim=True)) / wanted[:, None] + 127)


def test_blocks():
    x = randn(5, 130)
    codes, scale = run("npu_dynamic_block_quant", x)
    for i, block in enumerate(x.double().split(128, 1)):
        assert_quantised_rows(codes.split(128, 1)[i], scale[:, i], block)
    options = {"dst_type": E4M3, "row_block_size": 128}
    codes, scale = run("npu_grouped_dynamic_block_quant", x, ends(2, 5), **options)
    peaks = [[part.abs().max() for part in rows.split(128, 1)] for rows in x.split([2, 3])]
    assert_rounded(scale, torch.tensor(peaks).double() / 448)
    each = spread(scale[[0, 0, 1, 1, 1]], 1, 128, 130)
    assert_near(codes.double(), x / each, rtol=1 / 16, atol=2**-9)


def test_static_scales_by_group():
    x, scale, offset = randn(5, 8), 1 / scales(2, 8), torch.tensor([3.0])
    codes = run("npu_group_quant", x, scale, ends(2, 5), offset=offset)
    assert_whole(codes, x.double() * scale[[0, 0, 1, 1, 1]] + 3)
    codes, peak = run("npu_quant_max", x, torch.tensor([4.0]))
    assert_same(codes.double(), nearest(x.double() * 4, E5M2))
    assert peak.tolist() == [x.abs().max().item()]


def test_atb_quantize():
    x, y = randn(2, 16), torch.zeros(2, 16, dtype=torch.int8).npu()
    scale, zero = torch.tensor([2.0**-6]).half(), torch.tensor([3], dtype=torch.int8)
    torch.ops.atb._npu_quantize_per_tensor(x.npu(), scale.npu(), zero.npu(), y)
    assert_same(y, ((x.double() * 64).round() + 3).clamp(-128, 127).char())


def test_quant_scatter():
    cache, updates = integers(2, 4, 8), randn(2, 1, 8)
    result = run("npu_quant_scatter", cache, ends(3, 0), updates, torch.full([8], 2.0**-4))
    cache[[0, 1], [3, 0]] = (updates[:, 0].double() * 16).round().char()
    assert_same(result, cache)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, FP4], ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_mx(dtype, axis):
    x = randn(34, 70)
    stored, scale = run("npu_dynamic_mx_quant", x, axis=axis, dst_type=dtype)
    assert scale.shape == ((1, 70, 2) if axis == 0 else (34, 2, 2))
    wanted = mx_rounded(x, dtype, axis)
    assert_same(mx_values(stored, scale, axis), wanted)
    restored = run("npu_anti_mx_quant", stored, scale, axis=axis, src_type=dtype)
    assert_same(restored, wanted.bfloat16())


def test_mx_scales_that_round_up():
    x = randn(8, 64)
    result = run("npu_dynamic_mx_quant", x, dst_type=E4M3, scale_alg=1)
    assert_same(mx_values(*result), mx_rounded(x, E4M3, rounds_up=True))


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [("rint", [6, 2, -2, 0]), ("round", [6, 3, -3, 0.5]), ("floor", [6, 2, -3, 0])],
)
def test_mx_rounding(mode, wanted):
    x = torch.tensor([7, 2.5, -2.5, 0.25]).half()
    assert mx_values(*run("npu_dynamic_mx_quant", x, round_mode=mode)).tolist() == wanted


def test_mx_along_both_axes():
    x = randn(34, 40)
    results = run("npu_dynamic_mx_quant_with_dual_axis", x)
    assert_same(mx_values(*results[:2]), mx_rounded(x, FP4))
    assert_same(mx_values(*results[2:], 0), mx_rounded(x, FP4, 0))
    stored, by_row, by_column = run("npu_dynamic_block_mx_quant", x)
    values, tile = mx_values(stored, by_row), x[:32, :32].double()
    assert_same(mx_values(stored, by_column, 0), values)
    scale = 2 ** (tile.abs().max().log2().floor() - 2)
    assert_same(values[:32, :32], nearest(tile / scale, FP4) * scale)


def test_mx_in_groups():
    x = randn(70, 4)
    stored, scale = run("npu_grouped_dynamic_mx_quant", x, ends(3, 70))
    assert_same(mx_values(stored[:3], scale[:1], 0), mx_rounded(x[:3], E5M2, 0))
    assert_same(mx_values(stored[3:], scale[1:], 0), mx_rounded(x[3:], E5M2, 0))


def test_mx_in_two_levels():
    x = randn(2, 576).clamp(-3, 3)
    x[:, 0], x[:, 512] = 3, 12
    stored, coarse, fine = run("npu_dynamic_dual_level_mx_quant", x)
    assert coarse.tolist() == [[0.5, 2]] * 2
    scaled = (x / spread(coarse, 1, 512, 576)).half()
    assert_same(mx_values(stored, fine), mx_rounded(scaled, FP4))


def rms_norm(x, gamma, beta):
    return F.rms_norm(x.double(), gamma.shape, gamma.double(), 1e-6) + beta


def test_norms_with_given_scales():
    x, other, (gamma, beta) = randn(3, 16), randn(3, 16), randn(2, 16)
    scale, zero = scales(16), integers(16, bits=4).int()
    y = rms_norm(x, gamma, beta)
    codes = run("npu_rms_norm_quant", x, gamma, beta, scale[:1].half(), zero[:1].char())
    assert_whole(codes, y / scale[0] + zero[0])
    codes, rstd = run("npu_rms_norm_quant_v2", x, gamma, 1 / scale, beta=beta, div_mode=False)
    assert_whole(codes, y / scale)
    assert_rounded(rstd, (x.double().square().mean(1, keepdim=True) + 1e-6).rsqrt())
    first, second, total = run(
        "npu_add_rms_norm_quant", x, other, gamma, scale, zero, beta, 2 * scale
    )
    y = rms_norm(x.double() + other, gamma, beta)
    assert_whole(first, y / scale + zero)
    assert_whole(second, y / scale / 2)
    assert_same(total, x + other)


def test_norms_that_find_their_scales():
    x, other, (gamma, beta, smooth) = randn(3, 64), randn(3, 64), randn(3, 64)
    y = rms_norm(x.double() + other, gamma, beta)
    name, options = "npu_add_rms_norm_dynamic_quant", {"beta": beta, "smooth_scale1": smooth}
    first, second, _, scale, other_scale = run(name, x, other, gamma, **options)
    assert_quantised_rows(first, scale, y * smooth)
    assert second.shape == other_scale.shape == ()
    _, second, _, _, scale = run(name, x, other, gamma, output_mask=[False, True], **options)
    assert_quantised_rows(second, scale, y)
    stored, total, scale, _ = run("npu_add_rms_norm_dynamic_mx_quant", x, other, gamma, beta=beta)
    assert_same(mx_values(stored, scale), mx_rounded(y.half(), FP4))
    assert_same(total, x + other)
    stored, scale, _ = run("npu_rms_norm_dynamic_mx_quant", x, gamma)
    assert_same(mx_values(stored, scale), mx_rounded(rms_norm(x, gamma, 0).half(), FP4))


def swiglu(x, mode=0):
    gate, other = (x[:, ::2], x[:, 1::2]) if mode == 1 else x.chunk(2, 1)
    if mode in (1, 2):
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (other.clamp(-7, 7) + 1)
    return F.silu(gate).clamp(max=7) * other.clamp(-7, 7) if mode else F.silu(gate) * other


@pytest.mark.parametrize("mode", range(4))
def test_dequant_swiglu_quant(mode):
    x, by_column, by_row, smooth = (
        integers(5, 16).int(),
        scales(2, 16),
        scales(5) * 30,
        scales(2, 8),
    )
    options = {"weight_scale": by_column, "activation_scale": by_row, "quant_scale": smooth}
    options |= {"group_index": torch.tensor([1, 3]), "activate_left": True, "swiglu_mode": mode}
    groups = [0, 1, 1, 1]
    y = swiglu(x[:4].double() * by_column[groups] * by_row[:4, None], mode)
    codes, scale = run("npu_dequant_swiglu_quant", x, quant_mode=1, **options)
    assert_quantised_rows(codes[:4], scale[:4], y * smooth[groups])
    assert_whole(run("npu_dequant_swiglu_quant", x, **options)[0][:4], y / smooth[groups])


def test_swiglu_quant_returns_its_factor():
    x, smooth = randn(3, 16), scales(2, 8)
    options = {"group_index": ends(1, 3), "quant_mode": 1, "dst_type": torch.quint4x2}
    codes, factor = run("npu_swiglu_quant", x, smooth_scales=smooth, **options)
    y = swiglu(x.double().roll(8, 1)) * smooth[[0, 1, 1]]
    assert_quantised_rows(int4_values(codes), 1 / factor, y, 7)


def test_swiglu_to_mx():
    x = randn(5, 16)
    y = swiglu(x.double()).half()
    assert_same(mx_values(*run("npu_swiglu_mx_quant", x, activate_left=True)), mx_rounded(y, FP4))
    options = {"group_index": torch.tensor([2, 5]), "scale_alg": 0, "dst_type": FP4}
    *rows, stored, scale = run("npu_swiglu_mx_quant_with_dual_axis", x, **options)
    assert_same(mx_values(*rows), mx_rounded(y, FP4))
    assert_same(mx_values(stored[2:], scale[1:], 0), mx_rounded(y[2:], FP4, 0))


def test_the_gradient_of_swiglu_to_mx():
    x, grad = randn(5, 16).double().requires_grad_(), randn(5, 8)
    (wanted,) = torch.autograd.grad(swiglu(x), x, grad.double())
    name = "_npu_swiglu_backward_mx_quant_with_dual_axis"
    results = run(name, x.detach().half(), grad, scale_alg=0, dst_type=FP4)
    assert_same(mx_values(*results[:2]), mx_rounded(wanted.half(), FP4))
    assert_same(mx_values(*results[2:], 0), mx_rounded(wanted.half(), FP4, 0))


def test_gelu_quant():
    x, scale = randn(3, 8), 1 / scales(8)
    y = F.gelu(x.double()) * scale
    assert_quantised_rows(*run("npu_gelu_quant", x, input_scale=scale), y)
    assert_whole(run("npu_gelu_quant", x, input_scale=scale, quant_mode="static")[0], y)


def test_kronecker_quant():
    x, left, right = (integers(*shape, bits=3).half() for shape in [(2, 3, 8), (3, 3), (8, 8)])
    codes, scale = run("npu_kronecker_quant", x, left, right, 0.5)
    y = (left.double() @ x.double() @ right.double()).flatten(1)
    wanted = y.abs().amax(1) / 14
    assert_rounded(scale, wanted)
    assert_whole(int4_values(codes).flatten(1), y / wanted[:, None], 7)
    assert_same(
        mx_values(*run("npu_kronecker_quant", x, left, right, None, FP4)), mx_rounded(y, FP4)
    )


X, ROW, CACHE = torch.ones(4, 8).half(), torch.ones(8).half(), torch.ones(4, 2, 8).char()
BAD_CALLS = [
    ("multiple of 2", "npu_dynamic_mx_quant", [X[:, :3]], {}),
    ("out of range", "npu_dynamic_mx_quant", [X], {"axis": 2}),
    ("divisible by 32", "npu_dynamic_mx_quant", [X], {"block_size": 0}),
    ("must be one of", "npu_dynamic_mx_quant", [X], {"dst_type": torch.int8}),
    ("cannot have", "npu_dynamic_mx_quant", [X], {"dst_type": E4M3, "round_mode": "floor"}),
    ("must rise", "npu_grouped_dynamic_mx_quant", [X, ends(2, 5)], {}),
    ("mxscale must", "npu_anti_mx_quant", [X.to(E4M3), X.byte()], {}),
    ("must be positive", "npu_dynamic_block_quant", [X], {"col_block_size": 0}),
    ("not simulated", "npu_dynamic_block_quant", [X], {"round_mode": "hybrid"}),
    ("out of range", "npu_quant_scatter", [CACHE, ends(2), X[:1, None], ROW.float()], {}),
    ("out of range", "npu_quant_scatter", [CACHE, ends(4, 0)[None], X[:1, None], ROW.float()], {}),
    ("multiple of 8", "npu_convert_weight_to_int4pack", [X[:, :4].int()], {}),
    ("cannot hold", "npu_dtype_cast", [X, torch.float32, HIF8], {}),
    ("not simulated", "npu_dtype_cast", [X, torch_npu.float8_e8m0fnu], {}),
    ("gamma's shape", "npu_add_rms_norm_dynamic_quant", [X, X, ROW[:4]], {}),
    ("x2 must have", "npu_add_rms_norm_dynamic_quant", [X, X[:1], ROW], {}),
    ("1 or 8 elements", "npu_add_rms_norm_quant", [X, X, ROW, ROW[:3].float(), None], {}),
    ("even size", "npu_swiglu_mx_quant", [X[:, :7]], {}),
    ("add up to more than 4", "npu_dequant_swiglu_quant", [X], {"group_index": ends(3, 2).long()}),
    ("needs weight_scale", "npu_dequant_swiglu_quant", [X.int()], {}),
    ("kronecker_p2 must", "npu_kronecker_quant", [X[None], X[:, :4], X], {}),
]


@pytest.mark.parametrize(("message", "name", "args", "options"), BAD_CALLS)
def test_a_bad_call_names_its_fault(message, name, args, options):
    with pytest.raises((RuntimeError, IndexError), match=message):
        run(name, *args, **options)


def test_the_a2_has_no_narrow_floats():
    with use_chip("A2"):
        with pytest.raises(RuntimeError, match="no kernel"):
            run("npu_dynamic_mx_quant", X)
        with pytest.raises(RuntimeError, match="hifloat8 is not supported"):
            run("npu_dynamic_quant", X, dst_type=HIF8)
        assert torch_npu.npu_dynamic_mx_quant(X.to("meta"))[0].shape == (4, 4)
        assert run("npu_dequant_swiglu_quant", X, dst_type=E4M3)[0].dtype == torch.int8
