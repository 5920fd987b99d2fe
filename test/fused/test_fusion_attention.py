"""npu_fusion_attention against softmax written out."""

import pytest
import torch
import torch_npu

from support import assert_near, assert_same
from support.fused import check_against, each_dtype
from torch_npu_sim import use_chip

attend = torch_npu.npu_fusion_attention
BATCH, HEADS, QUERIES, KEYS = 2, 4, 5, 7
ROW, COLUMN = torch.arange(QUERIES)[:, None], torch.arange(KEYS)
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(scope="module")
def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


def qkv(dtype=torch.float32, key_heads=2):
    shapes = (BATCH, HEADS, QUERIES, 8), (BATCH, key_heads, KEYS, 8), (BATCH, key_heads, KEYS, 6)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def formula(q, k, v, pse=0, dropped=None, scale=1.0):
    k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = scale * (q @ k.mT + pse)
    if dropped is not None:
        scores = scores.masked_fill(dropped, -torch.inf)
    top = scores.amax(-1, keepdim=True)
    total = (scores - top).exp().sum(-1, keepdim=True)
    return scores.softmax(-1) @ v, *(x.expand(*x.shape[:-1], 8) for x in (top, total))


@each_dtype
@pytest.mark.parametrize("layout", FROM_BNSD)
def test_layouts_with_shared_heads_bias_and_mask(dtype, layout):
    arrange = FROM_BNSD[layout]
    dropped = (torch.rand(BATCH, 1, QUERIES, KEYS) < 0.3) & (COLUMN > 0)

    def expected(*inputs):
        out, *statistics = formula(*inputs, dropped, 0.5)
        return arrange(out), *statistics

    def actual(q, k, v, pse):
        tensors = map(arrange, (q, k, v))
        return attend(*tensors, HEADS, layout, pse=pse, atten_mask=dropped.npu(), scale=0.5)

    check_against(expected, actual, *qkv(dtype), torch.randn(1, HEADS, QUERIES, KEYS).to(dtype))


@pytest.mark.parametrize(
    ("mode", "dropped"),
    [
        (0, (COLUMN < ROW - 2) | (COLUMN > ROW + 1)),
        (1, COLUMN < 0),
        (2, COLUMN > ROW),
        (3, COLUMN > ROW + 2),
        (4, (COLUMN < ROW) | (COLUMN > ROW + 3)),
    ],
)
def test_sparse_modes(mode, dropped, triangle):
    options = {"sparse_mode": mode, "pre_tockens": 2, "next_tockens": 1}
    mask = triangle if mode >= 2 else torch.zeros(QUERIES, KEYS, dtype=torch.uint8).npu()
    check_against(
        lambda *x: formula(*x, dropped=dropped),
        lambda *x: attend(*x, HEADS, "BNSD", atten_mask=mask, **options),
        *qkv(),
    )
    check_against(formula, lambda *x: attend(*x, HEADS, "BNSD", **options), *qkv())


@pytest.mark.parametrize(("batch", "length"), [(5, 170), (2, 600)])
@pytest.mark.parametrize("mode", [1, 4])
def test_work_that_takes_several_steps(batch, length, mode, triangle):
    """A step takes two of the five short sequences, or 256 rows of a long one."""
    ahead = torch.arange(length + 3) - 3 - torch.arange(length)[:, None]
    if mode == 1:
        dropped = (torch.rand(batch, 1, length, length + 3) < 0.3) & (ahead != 0)
    else:
        dropped = (ahead < -40) | (ahead > 9)
    mask = dropped.npu() if mode == 1 else triangle
    options = {"atten_mask": mask, "sparse_mode": mode, "pre_tockens": 40, "next_tockens": 9}
    check_against(
        lambda *x: formula(*x, dropped),
        lambda q, k, v, pse: attend(q, k, v, HEADS, "BNSD", pse=pse, **options),
        torch.randn(batch, HEADS, length, 8) / 2,
        *torch.randn(2, batch, 2, length + 3, 8) / 2,
        torch.randn(batch, 1, length, length + 3),
    )


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_packed_sequences(triangle, softmax_layout):
    def expected(*tensors):
        parts = zip(*(x.transpose(0, 1).split([3, 5], 1) for x in tensors), strict=True)
        results = [
            formula(*part, dropped=triangle[:n, :n].cpu())
            for part, n in zip(parts, (3, 5), strict=True)
        ]
        by_token = [torch.cat(each, 1).transpose(0, 1) for each in zip(*results, strict=True)]
        by_head = [
            torch.cat([x.reshape(-1, HEADS, 8) for x in each])
            for each in zip(*results, strict=True)
        ]
        return by_token[0], *(by_token if softmax_layout else by_head)[1:]

    options = {"atten_mask": triangle, "sparse_mode": 3, "softmax_layout": softmax_layout}
    lengths = {"actual_seq_qlen": (3, 8), "actual_seq_kvlen": (3, 8)}
    check_against(
        expected,
        lambda *x: attend(*x, HEADS, "TND", **options, **lengths),
        *torch.randn(3, 8, HEADS, 8),
    )


@pytest.mark.parametrize(("mode", "aheads"), [(7, (2, 1)), (8, (1, 0))])
def test_packed_sequences_with_one_cut_and_a_flat_bias(mode, aheads, triangle):
    def expected(q, k, v, pse):
        parts = (x.unflatten(0, (2, -1)).transpose(1, 2) for x in (q, k, v))
        dropped = torch.stack([ROW + ahead < COLUMN for ahead in aheads])[:, None]
        out = formula(*parts, pse.view(2, HEADS, QUERIES, KEYS), dropped)[0]
        return out.transpose(1, 2).flatten(0, 1)

    options = {"atten_mask": triangle, "sparse_mode": mode, "next_tockens": -1}
    options |= {"actual_seq_qlen": (5, 10), "actual_seq_kvlen": (7, 14)}
    check_against(
        expected,
        lambda q, k, v, pse: attend(q, k, v, HEADS, "TND", pse, **options),
        *(x.transpose(1, 2).flatten(0, 1) for x in qkv()),
        torch.randn(2 * HEADS * QUERIES * KEYS),
    )


def test_packed_lengths_may_be_padded_or_short():
    x = torch.randn(5, 1, 8)

    def attend_to(totals):
        return attend(*[x.npu()] * 3, 1, "TND", actual_seq_qlen=totals, actual_seq_kvlen=totals)[0]

    for totals, lengths in (([2, 5, 0], [2, 3]), ([2, 4], [2, 2])):
        parts = x[: sum(lengths)].transpose(0, 1).split(lengths, 1)
        expected = torch.cat([formula(part, part, part)[0] for part in parts], 1).transpose(0, 1)
        assert_near(attend_to(totals)[: sum(lengths)], expected)
    for totals in ([2, 6], [4, 0, 2], [-1], []):
        with pytest.raises(RuntimeError, match="actual_seq_qlen"):
            attend_to(totals)


def test_a_row_that_sees_no_key(triangle):
    """From flash_attention_score in hicann/ops-transformer: a masked score is finite."""
    q, k, v = qkv(key_heads=HEADS)
    mask = (ROW == 0).expand(QUERIES, KEYS).npu()

    def first_row(q, k, v, **options):
        return attend(q.npu(), k.npu(), v.npu(), HEADS, "BNSD", **options)[0][:, :, 0]

    assert_near(first_row(q, k, v, atten_mask=mask), v.mean(2))
    assert not first_row(q, k, v, atten_mask=mask, inner_precise=2).any()
    assert not first_row(k, q, v[:, :, :QUERIES], atten_mask=triangle, sparse_mode=3).any()


def test_backward_with_merged_statistics():
    """Ring attention: each call has some of the keys, and the statistics of all of them."""
    q, k, v = (x.requires_grad_() for x in qkv())
    out, top, total = formula(q, k, v, scale=0.5)
    dy = torch.randn_like(out)
    given = {"softmax_max": top, "softmax_sum": total, "attention_in": out}
    given = {name: x.detach().npu() for name, x in given.items()}
    dq, dk, dv = zip(
        *(
            torch_npu.npu_fusion_attention_grad(
                *(x.detach().npu() for x in (q, *block, dy)),
                HEADS,
                "BNSD",
                scale_value=0.5,
                **given,
            )[:3]
            for block in zip(k.split(4, 2), v.split(4, 2), strict=True)
        ),
        strict=True,
    )
    expected = torch.autograd.grad(out, (q, k, v), dy)
    assert_near((sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), expected)


@pytest.mark.parametrize("mode", [5, 6])
def test_every_query_sees_the_prefix(mode):
    dropped = (COLUMN > ROW + 2) & (torch.tensor([4, 6]).view(BATCH, 1, 1, 1) <= COLUMN)
    mask = dropped if mode == 5 else torch.zeros(3072, 2048, dtype=torch.bool)
    options = {"atten_mask": mask.npu(), "sparse_mode": mode, "prefix": [4, 6]}
    check_against(
        lambda *x: formula(*x, dropped=dropped),
        lambda *x: attend(*x, HEADS, "BNSD", **options),
        *qkv(),
    )


@pytest.mark.parametrize("pse_type", [0, 2, 3])
def test_the_second_versions_biases(pse_type):
    pse = torch.rand(HEADS) if pse_type else torch.randn(1, HEADS, QUERIES, KEYS)
    distances = (ROW + 2 - COLUMN).abs() ** (0.5 if pse_type == 3 else 1)
    bias = -pse.view(-1, 1, 1) * distances if pse_type else pse
    options = {"pse": pse.npu(), "pse_type": pse_type, "q_start_idx": [2], "scale": 0.5}
    check_against(
        lambda *x: formula(*x, bias / 0.5, scale=0.5),
        lambda *x: torch_npu.npu_fusion_attention_v2(*x, HEADS, "BNSD", **options),
        *qkv(),
    )


def with_rope_and_sink(q, k, v, query_rope, key_rope, sink):
    """The sink is one more key, whose value is zero."""
    q, k = torch.cat([q, query_rope], 3), torch.cat([k, key_rope], 3)
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    return formula(q, k, v, torch.nn.functional.pad(sink.view(-1, 1, 1), (KEYS, 0)))


def test_rope_and_sink():
    q, k, v = qkv()
    extras = {"query_rope": qkv()[0], "key_rope": qkv()[1], "sink": torch.randn(HEADS)}
    exact = [x.double().requires_grad_() for x in (q, k, v, *extras.values())]
    expected = with_rope_and_sink(*exact)
    q, k, v, dy = (x.npu() for x in (q, k, v, torch.randn(expected[0].shape)))
    extras = {name: x.npu() for name, x in extras.items()}
    out, top, total = torch_npu.npu_fusion_attention_v2(q, k, v, HEADS, "BNSD", **extras)[:3]
    extras |= {"softmax_max": top, "softmax_sum": total, "attention_in": out}
    grads = torch_npu.npu_fusion_attention_grad_v2(q, k, v, dy, HEADS, "BNSD", **extras)
    expected += torch.autograd.grad(expected[0], exact, dy.cpu().double())
    actual = out, top, total, *grads[:3], *grads[4:]
    assert_near(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_autograd_reaches_rope_and_sink():
    def actual(q, k, v, query_rope, key_rope, sink):
        extras = {"query_rope": query_rope, "key_rope": key_rope, "sink": sink}
        return torch_npu.npu_fusion_attention_v2(q, k, v, HEADS, "BNSD", **extras)

    check_against(with_rope_and_sink, actual, *qkv(), *qkv()[:2], torch.randn(HEADS))
    check_against(
        lambda q, k, v, sink: with_rope_and_sink(q, k, v, q[..., :0], k[..., :0], sink),
        lambda q, k, v, sink: attend(q, k, v, HEADS, "BNSD", sink=sink),
        *qkv(),
        torch.randn(HEADS),
    )


def test_the_third_version_takes_lengths_in_tensors():
    def actual(*tensors):
        lengths = dict.fromkeys(("actual_seq_qlen", "actual_seq_kvlen"), torch.tensor([3, 6]))
        packed = (x.transpose(1, 2).flatten(0, 1) for x in tensors)
        out = torch_npu.npu_fusion_attention_v3(*packed, HEADS, "TND", **lengths)[0]
        return out.unflatten(0, (2, 3)).transpose(1, 2)

    check_against(lambda *x: formula(*x)[0], actual, *torch.randn(3, 2, HEADS, 3, 8))


def test_what_only_a2_is_known_to_refuse(triangle):
    q, k, v = (x.npu() for x in qkv())
    window = {"atten_mask": triangle, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": -2}
    lengths = {"actual_seq_qlen": [4], "actual_seq_kvlen": [2], "atten_mask": triangle}
    for phrase, call in {
        "pse shape": lambda: attend(q, k, v, HEADS, "BNSD", q.new_zeros(1, 1, QUERIES, KEYS)),
        "no valid data block": lambda: attend(q, k, v, HEADS, "BNSD", **window),
        "invalid row": lambda: attend(q[0], *[q[0, :2]] * 2, 5, "TND", sparse_mode=3, **lengths),
    }.items():
        assert call()[0].isfinite().all()
        with use_chip("A2"), pytest.raises(RuntimeError, match=phrase):
            call()


def test_backward_replays_the_dropout():
    q, k, _ = (x.npu() for x in qkv(key_heads=HEADS))
    v = torch.eye(KEYS).expand(BATCH, HEADS, -1, -1).npu().requires_grad_()  # Out is the weights.
    host_state = torch.get_rng_state()
    weights = attend(q, k, v, HEADS, "BNSD", keep_prob=0.5)[0]
    kept = weights.detach() != 0
    assert 0.35 < kept.float().mean().item() < 0.65
    assert_near(weights, 2 * (q @ k.mT).softmax(-1) * kept)
    assert_near(torch.autograd.grad(weights.sum(), v)[0][..., 0], weights.sum(2))
    assert_same(torch.get_rng_state(), host_state)
    assert not torch.equal(attend(q, k, v, HEADS, "BNSD", keep_prob=0.5)[0], weights)


def test_the_dropout_mask_can_be_drawn_again():
    q, k, v = (x.npu() for x in qkv())
    out, *_, seed, offset, scores = attend(q, k, v, HEADS, "BNSD", keep_prob=0.75)
    mask = torch_npu._npu_dropout_gen_mask(q, [scores], 0.25, seed, offset)
    assert_same(attend(q, k, v, HEADS, "BNSD", keep_prob=0.75, dropout_mask=mask)[0], out)
    with pytest.raises(RuntimeError, match="a bit for each of 280"):
        attend(q, k, v, HEADS, "BNSD", keep_prob=0.75, dropout_mask=mask[:9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        # huggingface/diffusers#14288
        ({"atten_mask": torch.zeros(BATCH, 1, 1, KEYS, dtype=torch.bool)}, "atten_mask must be"),
        ({"atten_mask": torch.zeros(QUERIES, KEYS)}, "bool or uint8"),
        ({"atten_mask": COLUMN > ROW, "sparse_mode": 3}, "2048 x 2048"),
        ({"head_num": 3}, "head_num=3"),
        ({"input_layout": "NSBD"}, "input_layout"),
        ({"keep_prob": 0}, "keep_prob"),
        ({"softmax_layout": "TND"}, "softmax_layout"),
        ({"atten_mask": COLUMN > ROW, "sparse_mode": 7}, "needs the TND layout"),
        ({"sink": torch.zeros(3)}, "each of 4 heads"),
        ({"atten_mask": COLUMN > ROW, "sparse_mode": 5}, "needs a prefix"),
        ({"padding_mask": torch.zeros(1)}, "padding_mask is not simulated"),
    ],
)
def test_bad_calls(options, message):
    options = {name: x.npu() if torch.is_tensor(x) else x for name, x in options.items()}
    with pytest.raises(RuntimeError, match=message):
        attend(*(x.npu() for x in qkv()), **{"head_num": HEADS, "input_layout": "BNSD", **options})
