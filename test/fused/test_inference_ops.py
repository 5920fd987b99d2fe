"""The rotary embeddings and attention of inference, expert gating and quantisation."""

import pytest
import torch
import torch_npu

from support import assert_near, assert_same, npu
from support.fused import check_against, each_dtype
from torch_npu_sim import use_chip

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

pytestmark = pytest.mark.usefixtures("on_a2")


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def turned(x, cos, sin, mode="half"):
    """Multiplies each pair of the first features, as a complex number, by cos + i sin."""
    n = cos.shape[-1]
    a, b = (slice(n), slice(n, 2 * n)) if mode == "half" else (slice(i, 2 * n, 2) for i in (0, 1))
    product, result = torch.complex(x[..., a], x[..., b]) * torch.complex(cos, sin), x.clone()
    result[..., a], result[..., b] = product.real, product.imag
    return result


def twice(x):
    return torch.cat([x, x], -1)


@each_half
@pytest.mark.parametrize("positions", [1, 5])
def test_interleave_rope(dtype, positions):
    check_against(
        lambda x, cos, sin: turned(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin),
        lambda x, cos, sin: torch_npu.npu_interleave_rope(x, twice(cos), twice(sin)),
        torch.randn(2, 3, 5, 64).to(dtype),
        *torch.randn(2, 2, 1, positions, 32).to(dtype),
        grad=False,
    )


@each_dtype
@pytest.mark.parametrize(
    ("chip", "layout", "mode", "shape"),
    [
        ("Ascend910B3", "BSND", "half", lambda heads: (2, 3, heads, 128)),
        ("Ascend910B3", "TND", "half", lambda heads: (3, heads, 128)),
        ("Ascend950", "BNSD", "interleave", lambda heads: (2, heads, 3, 8)),
    ],
)
def test_apply_rotary_pos_emb_overwrites_its_inputs(dtype, chip, layout, mode, shape):
    def op(query, key, *angles):
        angles = (twice(x) if mode == "half" else x.repeat_interleave(2, -1) for x in angles)
        results = torch_npu.npu_apply_rotary_pos_emb(query, key, *angles, layout, mode)
        assert [x.data_ptr() for x in results] == [query.data_ptr(), key.data_ptr()]
        return query, key

    query, key, cos, sin = (torch.randn(shape(heads)).to(dtype) for heads in (4, 2, 1, 1))
    with use_chip(chip):
        check_against(
            lambda q, k, *angles: (turned(q, *angles, mode), turned(k, *angles, mode)),
            op,
            *(query, key, cos[..., ::2], sin[..., ::2]),
            grad=False,
        )


@each_dtype
@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [0] * 32),
        ({"mrope_section": [8, 12, 12]}, [0] * 8 + [1] * 12 + [2] * 12),
        ({"mrope_section": [24, 20, 20], "cache_mode": "interleave"}, [0, 1, 2] * 20 + [0] * 4),
    ],
)
def test_mrope(dtype, mode, options, rows):
    positions, n = torch.randint(9, (3, 5)), len(rows)

    def formula(query, key, cache):
        cos, sin = (half[positions[rows].T, range(n)][:, None] for half in cache.chunk(2, 1))
        return [turned(x.view(5, -1, 128), cos, sin, mode).flatten(1) for x in (query, key)]

    given = (positions if options else positions[0].int()).npu()
    check_against(
        formula,
        lambda *a: torch_npu.npu_mrope(given, *a, 128, rotary_mode=mode, **options),
        *(torch.randn(shape).to(dtype) for shape in [(5, 256), (5, 128), (9, 2 * n)]),
        grad=False,
    )


def attention(hidden):
    def formula(query, key, value):
        scores = query @ key.repeat_interleave(2, 1).mT * 0.3
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)

    return formula


def check_attention(op, dtype, queries, hidden, **options):
    options |= {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.3}
    inputs = torch.randn(2, 4, queries, 16).to(dtype), *torch.randn(2, 2, 2, 5, 16).to(dtype)

    def with_merged_heads(*inputs):
        result = op(*(x.transpose(1, 2).flatten(2) for x in inputs), **options)
        return result.unflatten(2, (4, 16)).transpose(1, 2)

    for form in (with_merged_heads, lambda *a: op(*a, input_layout="BNSD", **options)):
        check_against(attention(hidden), form, *inputs, grad=False)


@each_half
def test_prompt_flash_attention(dtype):
    op, later = torch_npu.npu_prompt_flash_attention, torch.ones(3, 5).triu(1).bool()
    check_attention(op, dtype, 3, torch.tensor(False))
    # With a mask, the default next_tokens of 0 hides later keys too.
    mask = torch.rand(2, 3, 8) < 0.4
    mask[..., 0] = False
    check_attention(op, dtype, 3, mask[:, None, :, :5] | later, atten_mask=mask.npu())
    triangle = ones(1, 2048, 2048, dtype=torch.bool).triu(1)
    check_attention(op, dtype, 3, later.triu(3), atten_mask=triangle, sparse_mode=3)


@each_half
def test_incre_flash_attention(dtype):
    op, mask = torch_npu.npu_incre_flash_attention, torch.eye(2, 5).bool()
    check_attention(op, dtype, 1, torch.tensor(False))
    hidden = (mask | (torch.arange(5) >= torch.tensor([[2], [4]]))).view(2, 1, 1, 5)
    check_attention(op, dtype, 1, hidden, atten_mask=mask.npu(), actual_seq_lengths=[2, 4])


@each_dtype
def test_gating(dtype):
    x, finished = torch.randperm(48).view(2, 3, 8).to(dtype) / 8, torch.rand(2, 3) < 0.5
    _, experts, rows = check_against(
        lambda x: x.softmax(-1).topk(2).values,
        lambda x: torch_npu.npu_moe_gating_top_k_softmax(x, finished.npu(), 2),
        x,
        grad=False,
    )
    assert_same(experts, torch.where(finished[..., None], 8, x.topk(2).indices).int())
    assert rows.flatten(0, 1).tolist() == [[i, 6 + i] for i in range(6)]


def test_gating_prefers_the_first_of_equal_experts():
    assert torch_npu.npu_moe_gating_top_k_softmax(ones(1, 40), k=3)[1].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [(torch.qint8, torch.int8), (torch.quint8, torch.uint8), (torch.int32, torch.int32)],
    ids=str,
)
def test_quantize_rounds_to_even_and_saturates(target, dtype):
    x = torch.tensor([[0.25, 0.75, -1.25, 1e12], [2, 6, -1e12, 33]])
    scales, zero_points = torch.tensor([0.5, 4]), torch.tensor([0, 3], dtype=torch.int32)
    exact = x.double() / scales[:, None] + zero_points[:, None]
    expected = exact.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    assert_same(
        torch_npu.npu_quantize(x.npu(), scales.npu(), zero_points.npu(), target, 0), expected
    )


def test_quantize_by_multiplying_and_to_int4():
    x, scales = npu([[0, 1, 2, 3, 50, -1, -50, -2]]), npu([1, 1, 1, 2, 3, 1, 1, 1])
    result = torch_npu.npu_quantize(x, scales, ones(8), torch.qint8, 0, False)
    assert result.tolist() == [[1, 2, 3, 7, 127, 0, -49, -1]]
    packed = torch_npu.npu_quantize(x, scales, None, torch.quint4x2, -1, False)
    assert packed.dtype == torch.int32
    assert packed.tolist() == [[0xE8F76210 - 2**32]]


@each_half
@pytest.mark.parametrize("groups", [None, [], [1, 1, 6]])
def test_dynamic_quant(dtype, groups):
    x, smooth = torch.randn(2, 3, 16).to(dtype), torch.rand(3, 16).to(dtype)
    exact, options = x.double(), {}
    if groups:
        exact = exact * smooth[[0, 2, 2, 2, 2, 2]].view(2, 3, 16)
        options = {"smooth_scales": smooth.npu(), "group_index": npu(groups, torch.int32)}
    elif groups is not None:
        exact, options = exact * smooth[0], {"smooth_scales": smooth[0].npu()}
    result, scale = torch_npu.npu_dynamic_quant(x.npu(), **options)
    expected_scale = exact.abs().amax(-1) / 127
    assert_near(scale, expected_scale.float())
    assert result.dtype == torch.int8
    assert (result.cpu() - exact / expected_scale[..., None]).abs().max() < 0.5001


def test_dynamic_quant_to_int4():
    x = npu([[0, 2, 4, 6, 14, -2, -14, 8], [0] * 8])
    result, scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
    assert (result.tolist(), scale.tolist()) == ([[0x49F73210], [0]], [2, 0])


@each_half
@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float32], ids=str)
def test_dequantising(dtype, bias_dtype):
    left, right = (torch.randint(-128, 128, s, dtype=torch.int8) for s in [(2, 3, 40), (40, 4)])
    by_column, by_row = torch.rand(4) / 8, torch.rand(3) / 8
    bias = torch.randint(-900, 900, (4,)).to(bias_dtype)
    sums, scales = left.long() @ right.long(), by_row.double().outer(by_column.double())
    exact = (sums + bias) * scales if bias_dtype == torch.int32 else sums * scales + bias
    by_column, by_row, bias = by_column.npu(), by_row.npu(), bias.npu()
    product = torch_npu.npu_quant_matmul(
        left.npu(), right.npu(), by_column, pertoken_scale=by_row, bias=bias, output_dtype=dtype
    )
    assert_near(product, exact.to(dtype))
    first = torch_npu.npu_dequant_bias(
        sums[0].int().npu(), by_column, by_row, bias, output_dtype=dtype
    )
    assert_near(first, exact[0].to(dtype))


def test_quant_matmul_to_integers():
    left, right = npu([[100, 3], [-1, 2]], torch.int8), npu([[100], [7]], torch.int8)
    arguments, bias = (left, right, npu([0.25], torch.float32)), npu([1], torch.int32)
    offset = npu([2], torch.float32)
    assert torch_npu.npu_quant_matmul(*arguments, bias=bias, offset=offset).tolist() == [
        [127],
        [-19],
    ]
    sums = torch_npu.npu_quant_matmul(*arguments, bias=bias, output_dtype=torch.int32)
    assert sums.tolist() == [[10022], [-85]]


def test_an_encoded_scale_keeps_19_bits():
    """The layout is that of hicann/ops-nn's quant/trans_quant_param_v2."""
    scale, offset = npu([1 + 2**-11, -2], torch.float32), npu([2.6, -300], torch.float32)
    code = torch_npu.npu_trans_quant_param(scale, offset)
    assert code.tolist() == [1 << 46 | 3 << 37 | 0x3F800000, 1 << 46 | 256 << 37 | 0xC0000000]
    left, right = npu([[1]], torch.int8), npu([[5, -100]], torch.int8)
    assert torch_npu.npu_quant_matmul(left, right, code).tolist() == [[8, -56]]
    # With all of the scale, 2047 would become 2048.
    bias = npu([2042, 0], torch.int32)
    result = torch_npu.npu_quant_matmul(left, right, scale, bias=bias, output_dtype=torch.float16)
    assert result.tolist() == [[2047, 200]]


def mrope(positions, head_size=32, **options):
    query = ones(1, 32)
    return torch_npu.npu_mrope(
        npu(positions, torch.int64), query, query, ones(4, 32), head_size, **options
    )


def rotary(head_size, angles=None, **options):
    query, cos = ones(1, 4, 2, head_size), ones(*angles or (1, 4, 1, head_size))
    return torch_npu.npu_apply_rotary_pos_emb(query, query.clone(), cos, cos, **options)


def rope(head_size, heads=1, dtype=torch.float16):
    x, cos = (ones(1, n, 3, head_size, dtype=dtype) for n in (2, heads))
    return torch_npu.npu_interleave_rope(x, cos, cos)


def product(inner=4, columns=4, dtype=torch.float32, **options):
    left, right = ones(4, 4, dtype=torch.int8), ones(inner, 4, dtype=torch.int8)
    return torch_npu.npu_quant_matmul(left, right, ones(columns, dtype=dtype), **options)


def grouped(ends):
    return torch_npu.npu_dynamic_quant(
        ones(4, 8), smooth_scales=ones(2, 8), group_index=npu(ends, torch.int32)
    )


def decode(queries=1, **options):
    return torch_npu.npu_incre_flash_attention(ones(2, queries, 16), *ones(2, 2, 3, 16), **options)


BAD_CALLS = [
    ("one token", lambda: decode(2)),
    ("out of range", lambda: decode(actual_seq_lengths=[1, 4])),
    ("do not fit", lambda: decode(num_heads=2, num_key_value_heads=1)),
    ("not simulated", lambda: decode(pse_shift=ones(2, 1, 1, 3))),
    ("out of range", lambda: mrope([4])),
    ("out of range", lambda: mrope([-1])),
    ("positions must be", lambda: mrope([0, 1])),
    ("positions must be", lambda: mrope([0], mrope_section=[4, 6, 6])),
    ("add up to 16", lambda: mrope([[0]] * 3, mrope_section=[4, 4, 4])),
    ("at most head_size", lambda: mrope([0], 0)),
    ("at most head_size", lambda: mrope([0], 16)),
    ("rotary_mode only", lambda: mrope([0], rotary_mode="interleaved")),
    # https://github.com/vllm-project/vllm-ascend/pull/2847
    ("last dims is not 128", lambda: rotary(64)),
    ("only the mode half", lambda: rotary(128, rotary_mode="interleave")),
    ("one head", lambda: rotary(128, (1, 4, 2, 128))),
    ("needs 3 dimensions", lambda: rotary(128, layout="TND")),
    ("64", lambda: rope(32)),
    ("expected x", lambda: rope(64, heads=2)),
    ("DT_FLOAT", lambda: rope(64, dtype=torch.float32)),
    ("k should be in", lambda: torch_npu.npu_moe_gating_top_k_softmax(ones(2, 3), k=4)),
    ("too large", lambda: torch_npu.npu_moe_gating_top_k_softmax(ones(1, 2000), k=1025)),
    ("finished must", lambda: torch_npu.npu_moe_gating_top_k_softmax(ones(2, 3), ones(3).bool())),
    (
        "1 or 3 elements",
        lambda: torch_npu.npu_quantize(ones(2, 3), ones(2).float(), None, torch.qint8),
    ),
    ("out of range", lambda: torch_npu.npu_quantize(ones(3), ones(3).float(), None, torch.qint8)),
    ("multiple of 8", lambda: torch_npu.npu_dynamic_quant(ones(2, 4), dst_type=torch.quint4x2)),
    ("DT_FLOAT", lambda: torch_npu.npu_dynamic_quant(ones(2, 4).float())),
    ("only support", lambda: torch_npu.npu_dynamic_quant(ones(2, 4), quant_mode="perblock")),
    ("must rise", lambda: grouped([2, 5])),
    ("must rise", lambda: grouped([5, 4])),
    (
        "weight_scale must",
        lambda: torch_npu.npu_dequant_bias(ones(2, 3).int(), ones(2).float(), None, None),
    ),
    ("expected x1", lambda: product(inner=5)),
    ("scale must have", lambda: product(columns=3)),
    ("must be float32", lambda: torch_npu.npu_trans_quant_param(ones(2))),
    # https://github.com/vllm-project/vllm-ascend/issues/6636
    ("DT_FLOAT16", lambda: product(dtype=torch.float16, output_dtype=torch.float16)),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS)
def test_a_bad_call_names_its_fault(message, call):
    with pytest.raises((RuntimeError, IndexError), match=message):
        call()


def test_a_chip_that_lacks_the_op():
    with use_chip("Ascend910A"), pytest.raises(RuntimeError, match="no kernel"):
        mrope([0])
