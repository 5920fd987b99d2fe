"""The attention of the ATB library, whose lengths are on the host."""

import pytest
import torch
import torch_npu

from support import to_device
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
)

HEADS = {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.3}
QUERIES, KEYS = [3, 2], [5, 20]


def written(op, like, *args, **options):
    out = torch.empty_like(like, device="npu")
    on_host = {k: ints(options.pop(k)) for k in ("seq_len", "context_lens") if k in options}
    if "out" in op.overloads():
        on_host = {name: lengths.tolist() for name, lengths in on_host.items()}
    op(*to_device(args), **to_device(HEADS | options), **on_host, out=out)
    return out


def additive(hidden):
    return torch.zeros(hidden.shape).masked_fill(hidden, -10000).half()


def cached(tokens):
    q, k, v = halves(tokens, 4, 16), *halves(2, 25, 2, 16)
    (key_cache, table), (value_cache, _) = paged(k, KEYS), paged(v, KEYS)
    caches = {"key_cache": key_cache, "value_cache": value_cache, "block_table": table}
    return (q, k, v), caches | {"context_lens": KEYS}


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (torch_npu._npu_flash_attention, {"mask": additive(later(8, 8))}),
        (torch_npu._npu_flash_attention_v3, {"mask": additive(later(128, 128))}),
        (torch_npu.atb._npu_flash_attention_v2, {"mask": additive(later(8, 8)), "mask_type": 1}),
        (torch_npu._npu_flash_attention_unpad, {}),
        (torch_npu._npu_flash_attention_unpad_v2, {}),
    ],
)
def test_prefill(op, options):
    q, k, v = halves(5, 4, 16), *halves(2, 5, 2, 16)
    exact = packed_attention(q, k, v, QUERIES, QUERIES, later if options else None, scale=0.3)[0]
    assert_rounded(written(op, q, q, k, v, seq_len=QUERIES, **options), exact)


def test_a_bfloat16_mask_holds_ones():
    q, k, v = (x.bfloat16() for x in (halves(5, 4, 16), *halves(2, 5, 2, 16)))
    out = written(torch_npu._npu_flash_attention, q, q, k, v, later(5, 5).to(q), seq_len=[5])
    assert_rounded(out, attention(q, k, v, 0.3, later(5, 5))[0])


@pytest.mark.parametrize(
    ("op", "hidden"),
    [
        (torch_npu._npu_flash_attention_qlens, later(128, 128)),
        (torch_npu.atb._npu_flash_attention_prefix_v2, later(128, 128)),
        (torch_npu._npu_paged_attention_splitfuse_v2, later(128, 128)),
        (torch_npu._npu_paged_attention_splitfuse, later(20, 20)[[2, 3, 4, 18, 19]]),
    ],
)
def test_prefill_after_a_cached_prefix(op, hidden):
    tensors, caches = cached(5)
    out = written(op, tensors[0], tensors[0], mask=additive(hidden), seq_len=QUERIES, **caches)
    assert_rounded(out, packed_attention(*tensors, QUERIES, KEYS, later, scale=0.3)[0])


def test_prefix_encoder():
    tensors, caches = cached(5)
    op = torch_npu.atb.npu_self_attention_prefix_encoder
    out = on_card(op, tensors[0], *[*caches.values()][:3], QUERIES, KEYS, 4, 0.3, 2)
    assert_rounded(out, packed_attention(*tensors, QUERIES, KEYS, later, scale=0.3)[0])


@pytest.mark.parametrize(
    "op", [torch_npu._npu_paged_attention, torch.ops.atb._npu_paged_attention_v2]
)
@pytest.mark.parametrize("nz", [False, True])
def test_decode(op, nz):
    tensors, caches = cached(2)
    if nz:
        caches |= {name: in_nz_order(caches[name]) for name in ("key_cache", "value_cache")}
    out = written(op, tensors[0], tensors[0], workspace=torch.zeros(1).byte(), **caches)
    assert_rounded(out, packed_attention(*tensors, [1, 1], KEYS, scale=0.3)[0])


def test_decode_in_int8():
    q, k, v = (torch.randint(-9, 9, (n, 4, 32)).char() for n in (1, 5, 5))
    (key_cache, table), (value_cache, _) = paged(k, [5]), paged(v, [5])
    key_scale, value_scale = torch.rand(2, 4) / 20
    options = {"k_descale": key_scale, "v_descale": value_scale, "quant_type": 3, "outdata_type": 1}
    options |= {"block_table": table, "context_lens": [5], "num_kv_heads": 4}
    op = torch_npu._npu_paged_attention_quant
    out = written(op, q.half(), q, key_cache, value_cache, **options)
    scores = (q.double() * k).sum(-1) * key_scale * 0.3
    weights = (scores - scores.amax(0)).exp()
    exact = ((weights * 127).half().round()[..., None] * v.double()).sum(0) / 127
    assert_rounded(out[0], exact * (value_scale / weights.sum(0))[:, None])


def test_latent_attention():
    q, k = halves(2, 4, 48), halves(25, 1, 48)
    cache, table = paged(k, KEYS)
    exact, exact_lse = packed_attention(q, k, k[..., :32], [1, 1], KEYS, scale=0.3)
    options = {"block_table": table, "context_lens": KEYS, "num_kv_heads": 1, "mla_vheadsize": 32}
    assert_rounded(
        written(torch_npu._npu_paged_attention_mla, q[..., :32], q, cache, **options), exact
    )

    op = torch_npu.atb.npu_multi_head_latent_attention
    arguments = *q.split(32, 2), *cache.split(32, 3), table, KEYS, 4, 0.3, 1
    assert_rounded(on_card(op, *arguments), exact)
    assert_rounded(op(*to_device(arguments[:5]), ints(KEYS), *arguments[6:]), exact)
    assert_rounded(on_card(op, *arguments, True, calc_type="calc_type_ring")[1], exact_lse)


def test_ring_mla_adds_a_prefix_to_a_causal_start():
    q, k, v = halves(3, 2, 24), halves(8, 2, 24), halves(8, 2, 16)

    def ring(keys, lengths, **options):
        tensors = *q.split(16, 2), *k[keys].split(16, 2), v[keys], later(512, 512).half()
        return torch_npu.atb.npu_ring_mla(*to_device(tensors), ints(lengths), 2, 2, **options)

    first = ring(slice(5, 8), [3], mask_type="mask_type_triu", calc_type="calc_type_first_ring")
    assert_rounded(first[0], attention(q, k[5:], v[5:], hidden=later(3, 3))[0])
    options = {"pre_out": first[0], "prev_lse": first[1], "calc_type": "calc_type_default"}
    out, lse = ring(slice(5), [[3], [5]], mask_type="no_mask", **options)
    exact, exact_lse = attention(q, k, v, hidden=later(3, 8))
    torch.testing.assert_close(out.cpu().double(), exact, rtol=0, atol=3e-3)
    assert_rounded(lse, exact_lse[..., 0].T)

    # With more keys than queries, the vendor's reference starts the triangle at the top left.
    out = ring(slice(8), [[3], [8]], mask_type="mask_type_triu", calc_type="calc_type_first_ring")
    assert_rounded(out[0], attention(q, k, v, hidden=later(8, 8)[:3])[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_table": ints([[0, 1], [2, 7]])}, "block 7"),
        ({"context_lens": [5, 40]}, "length 40"),
        ({"context_lens": [5, -1]}, "length -1"),
        ({"seq_len": [3, 3]}, "more than the 5 tokens"),
        ({"mask": halves(5, 19)}, "does not cover sequence 1"),
        ({"num_heads": 2}, "2 heads do not fit"),
        ({"key_cache": halves(4, 16, 2, 8)}, "key_cache must be"),
    ],
)
def test_bad_calls(options, message):
    (q, _, _), caches = cached(5)
    good = caches | {"mask": halves(5, 20), "seq_len": QUERIES}
    with pytest.raises(RuntimeError, match=message):
        written(torch_npu._npu_paged_attention_splitfuse, q, q, **good | options)
