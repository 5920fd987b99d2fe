"""The sampling of tokens, random masks, and writes to parts of a cache."""

import pytest
import torch
import torch_npu

from support import assert_same, npu
from support.fused import check_against, each_dtype, ints

LOGITS = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2]).log()

pytestmark = pytest.mark.usefixtures("on_a2")


def floats(values):
    return npu(values, torch.float)


def ones(*shape):
    return torch.ones(shape).npu()


def only(words):
    return torch.where(torch.isin(torch.arange(5), torch.tensor(words)), LOGITS, -torch.inf)[None]


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [(None, 2, [1, 3]), (0.7, None, [1, 3, 4]), (0.7, 3, [1, 3]), (0, 9, [1]), (1, 5, range(5))],
)
def test_top_k_top_p(p, k, kept):
    logits = LOGITS[None].npu()
    filters = None if p is None else floats([p]), k and ints([k])
    assert_same(torch_npu.npu_top_k_top_p(logits, *filters), only(kept))
    word, left = torch_npu.npu_top_k_top_p_sample(
        logits, ints([k or 0]), floats([1 if p is None else p]), is_need_logits=True
    )
    assert_same((word, left), (torch.tensor([1]), only(kept)))


def test_top_k_keeps_ties():
    kept = torch_npu.npu_top_k_top_p(floats([[1, 2, 0, 1]]), None, ints([2]))
    assert kept.tolist() == [[1, 2, -torch.inf, 1]]


def test_sampling_with_noise():
    """The noise goes by rank after top-k, and by word without it."""
    logits, q = LOGITS.repeat(2, 1).npu(), floats([[1, 1, 0.01, 1, 1]] * 2)
    words, _ = torch_npu.npu_top_k_top_p_sample(logits, ints([3, 0]), floats([1, 1]), q)
    assert words.tolist() == [4, 2]


def test_multinomial_sampling_after_min_p():
    logits, n = LOGITS.repeat(2000, 1).npu(), 2000
    words, _ = torch_npu.npu_top_k_top_p_sample(
        logits, ints([0] * n), ones(n), min_ps=0.6 * ones(n), post_sample="multiNomial"
    )
    shares = words.cpu().bincount(minlength=5) / n
    assert shares.tolist() == pytest.approx([0, 8 / 13, 0, 5 / 13, 0], rel=0.1)


def test_exponential():
    def draw(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return torch_npu.npu_sim_exponential_(ones(4000), 4, generator=generator).cpu()

    assert (draw(1).mean().item(), draw(1).std().item()) == pytest.approx((0.25, 0.25), rel=0.1)
    assert draw(1).equal(draw(1))
    assert not draw(1).equal(draw(2))


def test_dropout_mask():
    def mask(offset):
        return torch_npu._npu_dropout_gen_mask(ones(1), [50, 81], 0.25, 7, offset).tolist()

    assert len(mask(0)) == 4096 // 8
    assert sum(byte.bit_count() for byte in mask(0)) == pytest.approx(3072, rel=0.05)
    assert mask(0) == mask(0) != mask(4)


@pytest.mark.parametrize("dtype", [torch.half, torch.int8], ids=str)
def test_scatter_nd_update(dtype):
    cache, updates = torch.zeros(3, 2, 2, dtype=dtype), torch.arange(6).view(3, 2).to(dtype)
    expected = cache.clone()
    expected[2, 1], expected[0, 0] = updates[0], updates[2]
    cache, arguments = cache.npu(), (ints([[2, 1], [-1, 1], [0, 0]]), updates.npu())
    assert_same(torch_npu.npu_scatter_nd_update(cache, *arguments), expected)
    assert not cache.any()
    assert torch_npu.npu_scatter_nd_update_(cache, *arguments) is cache
    assert_same(cache, expected)


def test_an_update_in_place_compiles():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def write(cache, slots, updates):
        torch_npu.npu_scatter_nd_update_(cache.view(-1), slots, updates)
        return cache.sum()

    cache = ones(2, 2)
    assert write(cache, ints([[2]]), floats([5])).item() == 8
    assert cache.tolist() == [[1, 1], [5, 1]]


def test_scatter_update():
    cache, updates = torch.zeros(2, 4).npu(), floats([[1, 2], [3, 4]])
    assert torch_npu.scatter_update(cache, ints([2, 0]), updates, 1).tolist() == [
        [0, 0, 1, 2],
        [3, 4, 0, 0],
    ]
    torch_npu.scatter_update_(cache, ints([[1, 0], [1, 2]]), updates, -1)
    assert cache.tolist() == [[0, 0, 0, 0], [1, 2, 3, 4]]


def test_scatter_list():
    caches, updates = [torch.zeros(3).npu() for _ in range(2)], floats([[1, 2], [3, 4]])
    copies = torch_npu.npu_scatter_list(
        caches, ints([1, 0]), updates, npu([1, 0], torch.uint8), axis=1
    )
    assert [x.tolist() for x in copies] == [[0, 1, 2], [0, 0, 0]]
    torch_npu.npu_scatter_list_(caches, ints([[2, 1], [0, 2]]), updates, axis=-1)
    assert [x.tolist() for x in caches] == [[0, 0, 1], [3, 4, 0]]


@each_dtype
def test_gather_sparse_index(dtype):
    index = torch.tensor([[2, 0], [2, 2]])
    gather, table = torch_npu.npu_gather_sparse_index, torch.randn(4, 3).to(dtype)
    check_against(lambda x: x[index], lambda x: gather(x, index.npu()), table)
    grad = torch_npu.npu_gather_sparse_index_backward(ones(2, 2, 1).to(dtype), [4, 1], index.npu())
    assert grad.tolist() == [[1], [0], [3], [0]]


def test_prefetch_changes_nothing():
    weight = ones(4).requires_grad_()
    assert torch_npu.npu_prefetch(weight, None, 1 << 20, 15) is None
    assert weight.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("npu_top_k_top_p", lambda: (ones(2, 4),), "p and k"),
        ("npu_top_k_top_p", lambda: (ones(2, 4), None, ints([1, -3])), "holds -3"),
        ("npu_top_k_top_p_sample", lambda: (ones(2, 4), ints([1, 1]), ones(3)), "top_p"),
        ("npu_sim_exponential_", lambda: (ones(2), -1), "lambd"),
        ("npu_scatter_nd_update_", lambda: (ones(2, 2), ints([[0, 2]]), ones(1)), "holds 2"),
        ("npu_scatter_nd_update_", lambda: (ones(2, 2), ints([[0]]), ones(1, 3)), "slices"),
        ("npu_scatter_nd_update_", lambda: (ones(2), ints([[0, 0]]), ones(1)), "last size"),
        ("scatter_update_", lambda: (ones(1, 4), ints([3]), ones(1, 2), 1), "index 3"),
        ("scatter_update_", lambda: (ones(1, 4), ints([[1, 0]]), ones(1, 2), 1), "sample 1"),
        ("npu_scatter_list_", lambda: ([ones(2, 2)], ints([0, 0]), ones(2, 1, 2)), "2 updates"),
        ("npu_gather_sparse_index", lambda: (ones(2, 2), ints([2])), "holds 2"),
        ("npu_prefetch", lambda: (ones(4), None, 1, 16), "offset: 16"),
    ],
)
def test_bad_calls(op, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(torch_npu, op)(*arguments())
