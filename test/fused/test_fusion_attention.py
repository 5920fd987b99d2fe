"""npu_fusion_attention against softmax written out."""

import pytest
import torch
import torch_npu

from support import assert_near, assert_same
from support.fused import check_against, each_dtype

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


def test_packed_sequences(triangle):
    def expected(*tensors):
        parts = zip(*(x.transpose(0, 1).split([3, 5], 1) for x in tensors), strict=True)
        results = [
            formula(*part, dropped=triangle[:n, :n].cpu())
            for part, n in zip(parts, (3, 5), strict=True)
        ]
        return [torch.cat(each, 1).transpose(0, 1) for each in zip(*results, strict=True)]

    lengths = {"actual_seq_qlen": (3, 8), "actual_seq_kvlen": (3, 8)}
    check_against(
        expected,
        lambda *x: attend(*x, HEADS, "TND", atten_mask=triangle, sparse_mode=3, **lengths),
        *torch.randn(3, 8, HEADS, 8),
    )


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
        ({"sparse_mode": 6}, "not simulated"),
        ({"padding_mask": torch.zeros(1)}, "padding_mask is not simulated"),
    ],
)
def test_bad_calls(options, message):
    options = {name: x.npu() if torch.is_tensor(x) else x for name, x in options.items()}
    with pytest.raises(RuntimeError, match=message):
        attend(*(x.npu() for x in qkv()), **{"head_num": HEADS, "input_layout": "BNSD", **options})
