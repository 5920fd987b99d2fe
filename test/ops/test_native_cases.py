"""Inputs from public bug reports, and the corners that random calls miss."""

import itertools
import math

import pytest
import torch

from support import FLOATS, INF, NAN, assert_same, needs_torch, npu

pytestmark = pytest.mark.usefixtures("lenient")
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
LENGTHS = [1, 3, 31, 64, 65, 1000, 70_001]


@each_float
@pytest.mark.parametrize("length", LENGTHS)
def test_extreme_of_only_infinities(dtype, length):
    """pytorch/pytorch#10237 and #11084."""
    for reduce, value in ((torch.max, -INF), (torch.min, INF)):
        x = torch.full((2, length), value, dtype=dtype).npu()
        assert reduce(x).item() == value
        for dim in (0, 1):
            values, indices = reduce(x, dim)
            assert (values.cpu() == value).all()
            assert not indices.cpu().any()


@each_float
@pytest.mark.parametrize("length", LENGTHS)
def test_nan_wins_at_any_position(dtype, length):
    """pytorch/pytorch#130295 and #120899, microsoft/onnxruntime#21455, Paddle#73693."""
    for position, nan in itertools.product({0, length // 2, length - 1}, (NAN, -NAN)):
        host = torch.full((length,), 3, dtype=dtype)
        host[position] = nan
        x, five = host.npu(), npu([5], dtype)
        for value in (x.max(), x.min(), *x.aminmax()):
            assert value.isnan().item()
        assert x.argmax().item() == x.argmin().item() == position
        for a, b in ((x, five), (five, x), (x, five.cpu()[0]), (five.expand(length).clone(), x)):
            assert_same(torch.minimum(a, b), host)
            assert_same(torch.maximum(a, b), host + 2)
            assert_same(torch.fmax(a, b), torch.full_like(host, 5))
        assert_same(x.clamp(0, 1), host - 2)
        assert_same(x.clamp(five - 5, five - 4), host - 2)


@each_float
@pytest.mark.parametrize("spared", [None, 0, 5000])
def test_inputs_full_of_nan(dtype, spared):
    """The loop that stops at each line's first NaN must give way if even one line has none."""
    host = torch.randn(3, 2000, 300).to(dtype)
    host.view(-1, 300)[torch.arange(6000), torch.randint(16, (6000,))] = NAN
    if spared is not None:
        host.view(-1, 300)[spared].nan_to_num_()
    for view in (host, host.permute(2, 0, 1).contiguous().permute(1, 2, 0), host.transpose(0, 1)):
        for reduce in (torch.min, torch.max, torch.aminmax):
            assert_same(tuple(reduce(view.npu(), dim=2)), tuple(reduce(view, dim=2)))
        assert_same(view.npu().amax((0, 2)), view.amax((0, 2)))
        assert_same(view.npu().argmin(), view.argmin())


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [10, 3001, 2**24 + 1])
def test_outputs_too_large_for_the_cache(dtype, width):
    """They are written with streaming stores, which need aligned addresses."""
    rows = 2**25 // dtype.itemsize // width + 1
    host = torch.arange(101).to(dtype).repeat(rows * (width + 3) // 101 + 1)
    host = host[: rows * (width + 3)].view(rows, -1)
    x = host.npu()
    assert torch.equal(x[:, 3:].clamp(20, 80).cpu(), host[:, 3:].clamp(20, 80))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_all_65536_bit_patterns(dtype):
    """Covers PaddlePaddle/Paddle#26344 and tenstorrent/tt-metal#27993."""
    host = torch.arange(-32768, 32768).to(torch.int16).view(dtype)
    x = host.npu()
    for test in (torch.isnan, torch.isinf, torch.isfinite, torch.isposinf, torch.isneginf):
        assert_same(test(x), test(host.float()))
    for partner in (host.roll(1), host.flip(0), -host, host[torch.randperm(65536)]):
        for select in (torch.minimum, torch.maximum, torch.fmin, torch.fmax):
            # Widening quiets signalling NaNs, on which the C library's fmin is inconsistent.
            expected = select(host.double(), partner.double()).to(dtype)
            assert_same(select(x, partner.npu()), expected)
        for dim, reduce in itertools.product((0, 1), (torch.min, torch.max, torch.aminmax)):
            pairs = torch.stack([host, partner], dim)
            assert_same(tuple(reduce(pairs.npu(), dim=dim)), tuple(reduce(pairs, dim=dim)))
    rows = host.view(-1, 64)
    assert_same(tuple(rows.npu().max(1)), tuple(rows.max(1)))


@each_float
def test_zeros_tie_and_keep_their_sign(dtype):
    x = npu([-0.0, 0.0] * 40, dtype)
    assert x.argmax().item() == x[1:].argmin().item() == 0
    assert x.view(40, 2).argmax(1).tolist() == [0] * 40
    for value in (x[::2].max(), x.max(0).values, x[::2].amin(), x.clamp(min=0)[0]):
        assert math.copysign(1, value.item()) == -1


@each_float
@pytest.mark.parametrize("length", [1, 40, 5000])
def test_the_sign_of_a_tie_between_zeros(dtype, length):
    """As docs/numerics.md defines it. The CPU's depends on the length and the instruction set."""
    for first in (0.0, -0.0):
        a, b = npu([first] * length, dtype), npu([-first] * length, dtype)
        both = torch.cat([a, b])
        kept = [
            a.maximum(b),
            a.minimum(b),
            a.fmax(b),
            a.clamp(b, b),
            both.max(0)[0],
            both.min(0)[0],
        ]
        assert all(tie.cpu().signbit().eq(a.cpu().signbit()[0]).all() for tie in kept)
        extremes = torch.stack([both.max(), both.amax(), both.min(), both.amin()]).cpu()
        assert extremes.signbit().tolist() == [False, False, True, True]


@pytest.mark.parametrize("length", [1, 5000])
def test_signalling_nans_and_denormals_keep_their_bits(length):
    def bits(x):
        return x.cpu().view(torch.int32).unique().tolist()

    signalling, denormal, zero = (
        npu([word] * length, torch.int32).view(torch.float32) for word in (0x7F800001, 1, 0)
    )
    assert bits(signalling.maximum(zero)) == bits(signalling.max()) == [0x7F800001]
    assert bits(signalling.fmax(denormal)) == [1]
    torch.set_flush_denormal(True)
    try:
        assert bits(torch.cat([zero, denormal]).max()) == [1]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
def test_indices_beyond_the_range_of_a_lane(dtype):
    x = torch.zeros(70_000, 70, dtype=dtype)
    rows = torch.arange(70) * 999 + 130
    x[rows, torch.arange(70)] = 1
    x[-1] = 1
    assert_same(x.npu().argmax(0), rows)
    assert_same(x.t().contiguous().npu().argmax(1), rows)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(5, 4, 31, 33), (7, 24, 90, 3), (2, 300, 7, 40)])
def test_every_order_of_four_dims(dtype, shape):
    """Each order has its own tiles, and some results are transposed on their way out."""
    stored = torch.randint(200, shape).to(dtype)
    for order in itertools.permutations(range(4)):
        host, x = stored.permute(order), stored.npu().permute(order)
        partner = torch.randint(200, host.shape).to(dtype)
        assert_same(torch.minimum(partner.npu(), x), torch.minimum(partner, host))
        for reduce, dim in itertools.product((torch.max, torch.aminmax), range(4)):
            assert_same(tuple(reduce(x, dim=dim)), tuple(reduce(host, dim=dim)))


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_either_part_decides_the_class_of_a_complex_number(dtype):
    parts = torch.tensor([1, INF, -INF, NAN], dtype=dtype.to_real())[torch.randint(4, (90, 700, 2))]
    x = torch.view_as_complex(parts).npu()
    for view in (lambda t: t, lambda t: t.transpose(0, 1), lambda t: t[::3, 5:], lambda t: t[0, 0]):
        assert_same(view(x).isnan(), view(parts).isnan().any(-1))
        assert_same(view(x).isinf(), view(parts).isinf().any(-1))
        assert_same(view(x).isfinite(), view(parts).isfinite().all(-1))


def test_many_dims_with_equal_strides():
    host = torch.randn(100)
    geometry = [2] * 19, [1] + [2] * 17 + [50]
    assert_same(host.npu().as_strided(*geometry).amax(-1), host.as_strided(*geometry).amax(-1))


def test_out_may_be_an_input_but_not_overlap_one():
    host = torch.randn(3, 100)
    x = host.npu()
    torch.clamp(x[0], x[1], x[2], out=x[1])
    assert_same(x[1], host[0].clamp(host[1], host[2]))
    for overlapping in (
        lambda: torch.maximum(x[0, 1:], x[1, 1:], out=x[0, :-1]),
        lambda: x[0, 1:].clamp_(min=x[0, :-1]),
        lambda: x[0, :1].expand(5).clamp_(0, 1),
    ):
        with pytest.raises(RuntimeError, match="single memory location"):
            overlapping()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(),
        lambda x: x.min(1).values,
        lambda x: x.amax((0, 1)),
        pytest.param(lambda x: x.aminmax(dim=0).min, marks=needs_torch("2.12")),
        lambda x: torch.maximum(x, x.flip(0)),
        lambda x: torch.fmin(x, x[0]),
        lambda x: x.clamp(-1, 1),
        lambda x: x.clone().clamp_(min=x[1]),
        lambda x: x.unbind(1)[2] * x.isfinite().all(),
    ],
)
def test_gradients(function):
    host = torch.randint(-3, 3, (4, 5)).float().requires_grad_()
    x = host.detach().npu().requires_grad_()
    for leaf in (host, x):
        function(leaf).square().sum().backward()
    assert_same(x.grad, host.grad)


def test_unbind_returns_views():
    x = torch.zeros(3, 4, device="npu")
    x.unbind(1)[2].fill_(7)
    assert x.tolist() == [[0, 0, 7, 0]] * 3
    assert x.unbind()[1]._base is x


def test_unbind_past_2_to_the_31_elements():
    """PaddlePaddle/Paddle#74224. The memory is never touched."""
    x = torch.empty(3, 2**31, dtype=torch.uint8, device="npu")
    assert [row.storage_offset() for row in x.unbind()] == [0, 2**31, 2**32]


def test_unbind_states_its_limit():
    """pytorch/pytorch#71266."""
    with pytest.raises(RuntimeError, match=r"60000000 slices.*limit of 16777216.*select.*split"):
        torch.empty(60_000_000, device="npu").unbind()


@pytest.mark.slow
def test_every_kernel_past_2_to_the_31_elements():
    count, high, low = 2**31 + 4096, 2**31 + 77, 2**31 + 2000
    x = torch.zeros(count, dtype=torch.float16, device="npu")
    x[high], x[low] = INF, -INF
    assert (x.max().item(), x.amin().item()) == (INF, -INF)
    assert [value.item() for value in x.aminmax()] == [-INF, INF]
    assert (x.argmax().item(), x.min(0).indices.item()) == (high, low)
    rows = x.view(-1, 4096)
    assert rows.max(0).indices[77].item() == 2**19
    assert rows.argmin(1)[-1].item() == 2000
    assert rows.t().argmax().item() == 77 * len(rows) + 2**19
    assert x.isinf().view(torch.uint8).argmax().item() == high
    assert x.isposinf().view(torch.uint8).argmax().item() == high
    assert x.isneginf().view(torch.uint8).argmax().item() == low
    assert x.isfinite().view(torch.uint8).argmin().item() == high
    one = torch.ones(1, dtype=x.dtype, device="npu")
    for select, expected in [
        (torch.minimum, [0, 1, -INF]),
        (torch.fmin, [0, 1, -INF]),
        (torch.maximum, [1, INF, 1]),
        (torch.fmax, [1, INF, 1]),
        (lambda x, one: x.clamp(-one, one), [0, 1, -1]),
        (lambda x, one: x.clamp(-2, 2), [0, 2, -2]),
    ]:
        assert select(x, one)[[count - 1, high, low]].tolist() == expected
    x[count - 1] = NAN
    assert x.isnan().view(torch.uint8).argmax().item() == count - 1
