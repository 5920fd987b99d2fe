"""npu_fused_infer_attention_score, and the ops that merge attentions."""

import pytest
import torch
import torch_npu

from support import assert_same
from support.attention import (
    assert_rounded,
    attention,
    halves,
    in_nz_order,
    ints,
    later,
    on_card,
    packed_attention,
    paged,
    triangle,
)

infer = torch_npu.npu_fused_infer_attention_score
infer_v2 = torch_npu.npu_fused_infer_attention_score_v2
HEADS = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.3}
QUERIES, KEYS = [3, 2], [5, 20]
FROM_BSND = {
    "BSND": lambda x: x,
    "BSH": lambda x: x.flatten(2),
    "BNSD": lambda x: x.transpose(1, 2),
    "NBSD": lambda x: x.permute(2, 0, 1, 3),
    "TND": lambda x: x.flatten(0, 1),
    "NTD": lambda x: x.flatten(0, 1).transpose(0, 1),
}


def padded(queries=3):
    return halves(2, queries, 4, 16), halves(2, 5, 2, 16), halves(2, 5, 2, 8)


def packed():
    return halves(5, 4, 16), *halves(2, 25, 2, 16)


def each_entry(q, k, v, **options):
    results = [attention(*own, scale=0.3, **options) for own in zip(q, k, v, strict=True)]
    return [torch.stack(each) for each in zip(*results, strict=True)]


@pytest.mark.parametrize(
    "layout", ["BSH", "BSND", "BNSD", "TND", "BNSD_BSND", "BSH_NBSD", "TND_NTD", "NTD_TND"]
)
def test_layouts(layout):
    tensors, (given, *_), wanted = padded(), layout.split("_"), layout.split("_")[-1]
    options = HEADS | {"input_layout": layout, "softmax_lse_flag": True}
    if "T" in layout:
        options |= {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [5, 10]}
    out, lse = on_card(infer, *map(FROM_BSND[given], tensors), **options)
    exact_out, exact_lse = each_entry(*tensors)
    assert_rounded(out, FROM_BSND[wanted](exact_out))
    assert_rounded(lse, FROM_BSND["TND" if "T" in layout else "BNSD"](exact_lse))


@pytest.mark.parametrize(
    ("mode", "hidden"),
    [
        (0, later(3, 5) | torch.ones(3, 5).tril(-2).bool()),
        (1, torch.eye(3, 5).bool()),
        (2, torch.ones(3, 5).triu(1).bool()),
        (3, later(3, 5)),
        (4, torch.ones(3, 5).tril(0).bool() | torch.ones(3, 5).triu(5).bool()),
    ],
)
def test_sparse_modes_with_a_bias(mode, hidden):
    tensors, bias = padded(), halves(1, 4, 3, 5)
    mask = [torch.zeros(3, 5).bool(), hidden][mode] if mode < 2 else triangle().char()
    options = {"sparse_mode": mode, "pre_tokens": 1, "next_tokens": 2, "pse_shift": bias}
    out, lse = on_card(infer, *tensors, input_layout="BSND", atten_mask=mask, **HEADS, **options)
    assert_rounded(out, each_entry(*tensors, hidden=hidden, bias=bias[0])[0])
    assert lse.numel() == 0


@pytest.mark.parametrize(
    "arrange",
    [
        lambda cache: cache.flatten(2),
        lambda cache: cache.transpose(1, 2),
        lambda cache: in_nz_order(cache).unflatten(1, (2, 1)),
    ],
    ids=["merged heads", "by head", "NZ"],
)
def test_paged_prefill_into_given_tensors(arrange):
    """As vllm-ascend calls it in a captured graph."""
    q, k, v = packed()
    (key_cache, table), (value_cache, _) = paged(k, KEYS), paged(v, KEYS)
    tensors = [x.npu() for x in (q, arrange(key_cache), arrange(value_cache))]
    options = HEADS | {"input_layout": "TND", "sparse_mode": 3, "atten_mask": triangle().npu()}
    options |= {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": KEYS}
    options |= {"block_table": table.npu(), "block_size": 16}
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(*tensors, **options)
    out = [torch.empty_like(tensors[0]), tensors[0].new_empty(1)]
    results = infer.out(*tensors, **options, workspace=workspace, out=out)
    assert results[0].data_ptr() == out[0].data_ptr()
    assert_rounded(out[0], packed_attention(q, k, v, QUERIES, KEYS, later, scale=0.3)[0])


def test_rope_and_sink():
    q, k, v = packed()
    q_rope, k_rope, sink = halves(5, 4, 8), halves(25, 2, 8), halves(4, dtype=torch.bfloat16)
    options = {"query_rope": q_rope, "key_rope": k_rope, "learnable_sink": sink}
    options |= {"actual_seq_qlen": [3, 5], "actual_seq_kvlen": [5, 25], "input_layout": "TND"}
    options |= {"num_query_heads": 4, "num_key_value_heads": 2, "return_softmax_lse": True}
    whole = torch.cat([q, q_rope], 2), torch.cat([k, k_rope], 2), v
    exact = packed_attention(*whole, QUERIES, KEYS, scale=0.2, sink=sink)
    for got, wanted in zip(on_card(infer_v2, q, k, v, softmax_scale=0.2, **options), exact):  # noqa: B905
        assert_rounded(got, wanted)


def test_lengths_left_padding_and_a_shared_prefix():
    q, k, v = padded(1)
    options = HEADS | {"input_layout": "BSND", "softmax_lse_flag": True}
    out, lse = on_card(infer, q, k, v, actual_seq_lengths_kv=[3, 0], **options)
    assert_rounded(out[:1], each_entry(q, k[:, :3], v[:, :3])[0][:1])
    assert not out[1].any()
    assert lse[1].isposinf().all()

    left = {"actual_seq_lengths_kv": [3], "kv_padding_size": torch.tensor([1])}
    assert_rounded(
        on_card(infer, q, k, v, **left, **options)[0], each_entry(q, k[:, 1:4], v[:, 1:4])[0]
    )

    prefix = {"key_shared_prefix": k[:1, :2], "value_shared_prefix": v[:1, :2]}
    whole = (torch.cat([x[[0, 0], :2], x], 1) for x in (k, v))
    assert_rounded(on_card(infer, q, k, v, **prefix, **options)[0], each_entry(q, *whole)[0])


@pytest.mark.parametrize(
    ("mode", "shape", "spread"),
    [
        (0, (1,), (1,)),
        (0, (2, 16), (2, 16)),
        (1, (2, 5), (2, 5, 1, 1)),
        (2, (2,), (2, 1)),
    ],
)
@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_keys_and_values(mode, shape, spread, bits):
    q, options, exact = halves(2, 1, 4, 16), {}, []
    for name in ("key", "value"):
        codes, scale, offset = torch.randint(-8, 8, (2, 5, 2, 16)), halves(*shape), halves(*shape)
        exact.append((codes + offset.double().view(spread)) * (scale / 8).view(spread))
        words = ((codes & 15).unflatten(3, (2, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
        options |= {name: codes.char() if bits == 8 else words, f"{name}_antiquant_mode": mode}
        options |= {f"{name}_antiquant_scale": scale / 8, f"{name}_antiquant_offset": offset}
    out = on_card(infer, q, input_layout="BSND", **HEADS, **options)[0]
    assert_rounded(out, each_entry(q, *exact)[0])


def test_quantised_output():
    tensors, options = padded(), {"quant_scale2": torch.tensor([99.0]), "input_layout": "BSND"}
    out = on_card(infer, *tensors, quant_offset2=torch.tensor([3.0]), **HEADS, **options)[0]
    assert_same(out, (each_entry(*tensors)[0] * 99 + 3).round().clamp(-128, 127).char())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_table": ints([[0, 0], [1, 4]])}, "block 4 of sequence 1 is out of range"),
        ({"block_table": ints([[-1, 0], [1, 2]])}, "block -1"),
        ({"block_table": ints([[0, 1]])}, "a row for each of 2"),
        ({"actual_seq_lengths_kv": [5, 33]}, "length 33"),
        ({"actual_seq_lengths_kv": None}, "needs actual_seq_lengths_kv"),
        ({"actual_seq_lengths": [3, 6]}, "more than the 5 tokens"),
        ({"block_size": 8}, "block_size is 8"),
        ({"num_key_value_heads": 3}, "multiple of the 3 key heads"),
        ({"input_layout": "SBH"}, "input_layout must be"),
        ({"atten_mask": later(3, 20), "sparse_mode": 3}, "2048 x 2048"),
        ({"atten_mask": later(3, 5)}, "does not cover"),
        ({"query_rope": halves(5, 4, 8)}, "given together"),
        ({"sparse_mode": 9}, "not simulated"),
        ({"quant_scale1": torch.ones(1)}, "quant_scale1 is not simulated"),
    ],
)
def test_bad_calls(options, message):
    q, k, _ = packed()
    cache, table = paged(k.flatten(1), KEYS)
    good = HEADS | {"input_layout": "TND", "block_table": table, "block_size": 16}
    good |= {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": KEYS}
    with pytest.raises(RuntimeError, match=message):
        on_card(infer, q, cache, cache, **good | options)


def test_attention_update():
    q, k, v = packed()
    parts = [attention(q, *own) for own in zip(k.split(KEYS), v.split(KEYS), strict=True)]
    outs = [out.flatten(0, 1).float() for out, _ in parts] + [torch.zeros(20, 16)]
    lses = [lse.flatten().float() for _, lse in parts] + [torch.full((20,), torch.inf)]
    exact_out, exact_lse = attention(q, k, v)
    for arguments in ((lses, outs), ([torch.stack(lses)], [torch.stack(outs)])):
        out, lse = on_card(torch_npu.npu_attention_update, *arguments, 1)
        assert_rounded(out, exact_out.flatten(0, 1))
        assert_rounded(lse, exact_lse.flatten())
    assert on_card(torch_npu.npu_attention_update, lses, outs, 0)[1] is None
    with pytest.raises(RuntimeError, match="matching P and T"):
        on_card(torch_npu.npu_attention_update, lses[:2], outs, 0)


@pytest.mark.parametrize(("layout", "softmax_layout"), [("SBH", ""), ("TND", ""), ("TND", "TND")])
def test_ring_attention_update(layout, softmax_layout):
    q, keys, values = torch.randn(2, 3, 4, 8), *torch.randn(2, 2, 2, 5, 4, 8)
    arrange = FROM_BSND.get(layout, lambda x: x.transpose(0, 1).flatten(2))
    options = {"scale": 0.3, "softmax_layout": softmax_layout}
    options |= {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]} if layout == "TND" else {}
    parts = [
        on_card(torch_npu.npu_fusion_attention, *map(arrange, (q, *own)), 4, layout, **options)[:3]
        for own in zip(keys, values, strict=True)
    ]
    options = {"input_layout": layout, "input_softmax_layout": softmax_layout}
    options["actual_seq_qlen"] = torch.tensor([0, 3, 6]).npu()
    out, top, total = torch_npu.npu_ring_attention_update(*parts[0], *parts[1], **options)
    exact_out, exact_lse = each_entry(q, torch.cat([*keys], 1), torch.cat([*values], 1))
    assert_rounded(out, arrange(exact_out))
    exact_lse = exact_lse if softmax_layout else exact_lse.transpose(1, 2)
    assert_rounded((top + total.log())[..., 7].flatten(), exact_lse.flatten())
    with pytest.raises(RuntimeError, match="cur_softmax_sum must have the shape"):
        torch_npu.npu_ring_attention_update(*parts[0], *parts[1][:2], total[:1], **options)
