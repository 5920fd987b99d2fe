"""Block-sparse attention, DeepSeek's indexer and sparse attention, and the gated delta rule."""

import pytest
import torch
import torch_npu

from support import assert_near, assert_same
from support.attention import assert_rounded, attention, halves, ints, later, on_card, paged
from support.fused import check_against
from torch_npu_sim import use_chip

QUERIES, KEYS = [3, 2], [5, 20]
LENGTHS = {"actual_seq_lengths_query": ints([3, 5]), "layout_query": "TND"}


def test_block_sparse_attention():
    mask = torch.rand(2, 4, 2, 2) < 0.5
    mask[..., 0] |= ~mask[..., 1]
    mask[0, ..., 0] = True
    hidden = ~mask.repeat_interleave(2, 2).repeat_interleave(16, 3)

    def formula(q, k, v):
        sequences = zip(q.split(QUERIES), k.split(KEYS), v.split(KEYS), hidden, strict=True)
        results = [
            attention(q, k, v, 0.25, own[:, : len(q), : len(k)]) for q, k, v, own in sequences
        ]
        return [torch.cat(each) for each in zip(*results, strict=True)]

    def op(*tensors, blocks=(2, 16)):
        lengths = {"actual_seq_lengths": QUERIES, "actual_seq_lengths_kv": KEYS}
        return torch_npu.npu_block_sparse_attention(
            *tensors,
            mask.char().npu(),
            blocks,
            num_key_value_heads=2,
            softmax_lse_flag=1,
            **lengths,
        )

    tensors = halves(5, 4, 16), *halves(2, 25, 2, 16)
    check_against(formula, op, *tensors)
    with pytest.raises(RuntimeError, match="does not cover sequence 0"):
        on_card(op, *tensors, blocks=(1, 16))
    with use_chip("A2"), pytest.raises(RuntimeError, match="multiple of 128"):
        on_card(op, *tensors)


def best_keys(q, k, weights, key_scales=None):
    """The best 4 for each query, and their scores."""
    rows = []
    for own in zip(*(x.split(QUERIES) for x in (q, weights)), torch.arange(25).split(KEYS)):  # noqa: B905
        scores = (
            own[1].double()[..., None] * (own[0].double() @ k[own[2], 0].T.double()).relu()
        ).sum(1)
        scores *= 1 if key_scales is None else key_scales[own[2], 0]
        scores = scores.masked_fill(later(*scores.shape), -torch.inf)
        rows.append([x[:, None, :4] for x in scores.sort(descending=True, stable=True)])
    values, places = (torch.cat(each) for each in zip(*rows, strict=True))
    return places.masked_fill(values.isinf(), -1).int(), values


def test_indexer():
    q, k, weights = halves(5, 4, 16), halves(25, 1, 16), halves(5, 4)
    cache, table = paged(k, KEYS)
    options = LENGTHS | {"sparse_count": 4, "return_value": True}
    exact_places, exact_values = best_keys(q, k, weights)
    for key, form in (
        (k, {"layout_key": "TND", "actual_seq_lengths_key": ints([5, 25])}),
        (
            cache,
            {"layout_key": "PA_BSND", "actual_seq_lengths_key": ints(KEYS), "block_table": table},
        ),
    ):
        places, values = on_card(
            torch_npu.npu_lightning_indexer, q, key, weights, **options, **form
        )
        assert_same(places, exact_places)
        assert_rounded(values, exact_values)
    with pytest.raises(RuntimeError, match="weights must have the tokens"):
        on_card(torch_npu.npu_lightning_indexer, q, key, weights[:4], **options, **form)


def test_quantised_indexer():
    q, k = (torch.randint(-9, 9, shape).char() for shape in ((5, 4, 16), (25, 1, 16)))
    weights, query_scales, key_scales = halves(5, 4), halves(5, 4).abs(), halves(25, 1).abs()
    (cache, table), (scales, _) = paged(k, KEYS), paged(key_scales, KEYS)
    options = {"layout_key": "PA_BSND", "actual_seq_lengths_key": ints(KEYS), "block_table": table}
    arguments = q, cache, weights, query_scales, scales, 0, 0
    op = torch_npu.npu_quant_lightning_indexer
    places = on_card(op, *arguments, sparse_count=4, **LENGTHS, **options)
    assert_same(places, best_keys(q, k, weights * query_scales, key_scales)[0])


NAMED = ints([[2, 0, 4], [3, -1, 1], [4, 4, 0], [19, 7, 18], [19, 25, 2]])[:, None]
SEEN = [[2, 0], [3], [4, 4, 0], [12, 23], [24, 7]]  # Among all 25 keys.


def attention_to_seen(q, k, v, seen=SEEN, **options):
    rows = [attention(q[[i]], k[own], v[own], 0.3, **options) for i, own in enumerate(seen)]
    return [torch.cat(each) for each in zip(*rows, strict=True)]


def test_sparse_attention():
    options = {"layout_query": "TND", "layout_kv": "TND", "return_softmax_lse": True}
    options |= {"actual_seq_lengths_query": ints([3, 5]).npu(), "sinks": torch.randn(4).npu()}
    options |= {"actual_seq_lengths_kv": ints([5, 25]).npu()}

    def formula(q, k, v, q_rope, k_rope, seen=SEEN):
        whole = torch.cat([q, q_rope], 2), torch.cat([k, k_rope], 2), v
        return attention_to_seen(*whole, seen, sink=options["sinks"].cpu())

    def op(q, k, v, q_rope, k_rope, named=NAMED, **more):
        more |= {"query_rope": q_rope, "key_rope": k_rope}
        return torch_npu.npu_sparse_flash_attention(q, k, v, named.npu(), 0.3, **options, **more)

    tensors = halves(5, 4, 16), *halves(2, 25, 1, 16), halves(5, 4, 8), halves(25, 1, 8)
    _, top, total = check_against(lambda *x: formula(*x)[0], op, *tensors)
    assert_rounded((top + total.log())[0], formula(*tensors)[1][..., 0])

    pairs = on_card(op, *tensors, named=ints([[[1]]] * 5), sparse_block_size=2)[0]
    assert_rounded(pairs, formula(*tensors, [[2], [2, 3], [2, 3], [7, 8], [7, 8]])[0])
    with pytest.raises(RuntimeError, match="sparse_indices holds -2"):
        on_card(op, *tensors, named=NAMED - 1)


def test_sparse_attention_to_quantised_keys():
    q, rope, scales = halves(5, 4, 24), halves(25, 1, 8), torch.rand(25, 1, 2) / 4
    codes = torch.randint(-9, 9, (25, 1, 16)).char()
    cache, table = paged(torch.cat([x.view(torch.int8) for x in (codes, rope, scales)], 2), KEYS)
    options = {"layout_kv": "PA_BSND", "actual_seq_lengths_kv": ints(KEYS), "block_table": table}
    options |= LENGTHS | {"tile_size": 8, "rope_head_dim": 8, "attention_mode": 2}
    op, v = (
        torch_npu.npu_kv_quant_sparse_flash_attention,
        (codes * scales.repeat_interleave(8, 2)).half(),
    )
    out = on_card(op, q, cache, cache, NAMED, 0.3, 2, 2, **options)
    assert_rounded(out, attention_to_seen(q, torch.cat([v, rope], 2), v)[0])
    with pytest.raises(RuntimeError, match="each key must be 16 bytes"):
        on_card(op, q, cache[..., 1:], cache, NAMED, 0.3, 2, 2, **options)


def delta_rule(q, k, v, beta, decay, state):
    """S = S decay (I - beta k k') + beta v k', and o = S q / 2. Returns each token's o and S."""
    q, k = (x.double().repeat_interleave(2, 1)[..., None] for x in (q, k))
    v, beta, states = v.double()[..., None], beta.double()[..., None, None], [state.double()]
    for i in range(len(q)):
        kept = torch.eye(8) - beta[i] * k[i] @ k[i].mT
        states.append(states[-1] * decay[i, :, None] @ kept + beta[i] * v[i] @ k[i].mT)
    return (torch.stack(states[1:]) @ q / 2)[..., 0], torch.stack(states[1:])


def delta_inputs():
    shapes = (5, 2, 8), (5, 2, 8), (5, 4, 6), (5, 4)
    return [halves(*shape, dtype=torch.bfloat16) / 2 for shape in shapes]


def each_delta_rule(tensors, gate, starts):
    parts = zip(*(x.split(QUERIES) for x in (*tensors, gate.double().exp())), starts, strict=True)
    return [torch.cat(each) for each in zip(*(delta_rule(*own) for own in parts), strict=True)]


def test_chunked_delta_rule():
    tensors, g, state = delta_inputs(), -torch.rand(5, 4), torch.randn(2, 4, 6, 8)
    options = {"beta": tensors[3], "g": g, "scale": 0.5, "actual_seq_lengths": ints(QUERIES)}
    op = torch_npu.npu_chunk_gated_delta_rule
    out, final = on_card(op, *tensors[:3], initial_state=state, **options)
    exact, states = each_delta_rule(tensors, g[..., None], state)
    assert_rounded(out, exact)
    assert_rounded(final, states[[2, 4]])
    with pytest.raises(RuntimeError, match="a state for each of 2"):
        on_card(op, *tensors[:3], initial_state=state[:1], **options)


def test_recurrent_delta_rule_resumes_from_the_accepted_token():
    tensors, g, gk = delta_inputs(), -torch.rand(5, 4), -torch.rand(5, 4, 8)
    state, places = torch.randn(6, 4, 6, 8), ints([4, 1, 0, 5, 2])
    options = {"beta": tensors[3], "g": g, "gk": gk, "scale": 0.5, "ssm_state_indices": places}
    options |= {"actual_seq_lengths": ints(QUERIES), "num_accepted_tokens": ints([2, 1])}
    exact, states = each_delta_rule(tensors, g[..., None] + gk, state[[1, 5]])
    op = torch_npu.npu_recurrent_gated_delta_rule_functional
    out, after = on_card(op, *tensors[:3], state, **options)
    assert_rounded(out, exact)
    assert_rounded(after, state.double().index_copy(0, places.long(), states))

    on_device, moved = state.npu(), {k: x.npu() for k, x in options.items() if k != "scale"}
    torch_npu.npu_recurrent_gated_delta_rule(
        *(x.npu() for x in tensors[:3]), on_device, scale=0.5, **moved
    )
    assert_near(on_device, after)
    for bad in ({"ssm_state_indices": places + 1}, {"num_accepted_tokens": ints([1, 3])}):
        with pytest.raises(RuntimeError, match="out of range"):
            on_card(op, *tensors[:3], state, **options | bad)
