"""The rows of the saturation table in docs/numerics.md, and the overflow flag."""

import pytest
import torch
import torch_npu
from torch import nn

from support import INF, NAN, assert_near, assert_same, npu
from torch_npu_sim import use_chip

MAX = 65504


def flag():
    return torch.npu.utils.npu_check_overflow(0.0)


@pytest.mark.parametrize(("chip", "expected"), [("910A", [MAX, 0]), ("950", [INF, NAN])])
def test_examples_from_the_vendors_manual(chip, expected):
    with use_chip(chip):
        assert_same(torch.cat([npu([12]).exp(), npu([-1]).sqrt()]), npu(expected))


@pytest.mark.parametrize(
    ("chip", "saturated"),
    [
        ("910A", [torch.float16, torch.float32]),
        ("310P3", [torch.float16, torch.float32]),
        ("310B1", [torch.float16, torch.bfloat16, torch.float32]),
        ("A2", [torch.float16, torch.bfloat16]),
        ("A3", [torch.float16, torch.bfloat16]),
    ],
)
def test_dtypes_that_saturate(chip, saturated):
    with use_chip(chip, saturate=True):
        for dtype in {*saturated, torch.float32, torch.float64}:
            top = torch.finfo(dtype).max
            expected = [top, -top, 0] if dtype in saturated else [INF, -INF, NAN]
            assert_same(npu([1, -1, 0], dtype) / 0, npu(expected, dtype))
            assert flag()


@pytest.mark.usefixtures("on_910a")
@pytest.mark.parametrize(
    "move",
    [
        lambda h, big: torch.where(h < 0, h, big),
        lambda h, big: h.fill_(big),
        lambda h, big: torch.cat([h[:0], big.long()[None]]),
        lambda h, big: torch.stack([h[0], big.long()])[1:],
        lambda h, big: torch.cat([big[None]], out=h),
        lambda h, big: h.masked_fill(h > 0, big),
        lambda h, big: h.index_fill_(0, npu([0], torch.int64), big),
        lambda h, big: h.slice_scatter(big[None]),
    ],
)
def test_an_op_that_moves_values_saturates_those_that_it_casts(move):
    assert_same(move(npu([1]), npu(1e6, torch.float32)), npu([MAX]))
    assert flag()


def test_blocks_closed_out_of_order_keep_the_outer_flag():
    with use_chip("910A"):
        npu([12]).exp()
        blocks = [use_chip("310P3"), use_chip("910A")]
        for block in blocks:
            block.__enter__()
        for block in blocks:
            block.__exit__(None, None, None)
        assert flag()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_convolutions_sum_in_fp32(dtype):
    ones = torch.ones(8192, 1, 1, dtype=dtype).npu()
    assert torch.conv_tbc(ones, ones, ones[0, 0] * 0).item() == 8192
    assert nn.functional.conv1d(ones.view(1, 1, -1), ones.view(1, 1, -1)).item() == 8192
    assert nn.functional.conv_transpose1d(ones.view(1, -1, 1), ones).item() == 8192


@pytest.mark.usefixtures("on_910a")
class TestOn910A:
    @pytest.mark.parametrize(
        "compute",
        [
            lambda x: x * 2,
            lambda x: x.add_(x),
            lambda x: torch.add(x, x, out=x),
            lambda x: torch.mul(x, 2, out=x.new_full(x.shape, NAN)),
            lambda x: torch._foreach_mul([x], 2)[0],
            lambda x: torch._foreach_add_([x], [x])[0],
            lambda x: x.expand(2, -1).sum(0),
            lambda x: (x.float() * 2).half(),
            lambda x: torch.maximum(x.float() * 2, x.float() * 2, out=x),
            lambda x: x.index_put_((torch.arange(2),), x.clone(), accumulate=True),
            lambda x: x.scatter_add(0, torch.arange(2).npu(), x),
            lambda x: torch.addmm(x.new_full((2,), NAN), x.new_full((1, 1), 2), x[None], beta=0)[0],
            lambda x: torch.autograd.grad(x.requires_grad_() * 2, x, x.detach())[0],
            lambda x: torch.view_as_real(torch.view_as_complex(x.float()) * 1e38).half(),
        ],
    )
    def test_every_form_saturates_and_flags(self, compute):
        assert compute(npu([40000, -40000])).tolist() == [MAX, -MAX]
        assert flag()

    @pytest.mark.parametrize(
        "compute",
        [
            lambda x: x + 0,
            lambda x: x.add_(0),
            lambda x: x.cpu().float().npu().half(),
            lambda x: x.clamp(-INF, INF),
            lambda x: x.maximum(x),
            lambda x: x[:, None].amax(1),
        ],
    )
    def test_an_operands_infinity_saturates_without_the_flag(self, compute):
        assert compute(npu([INF, -INF, NAN])).tolist() == [MAX, -MAX, 0]
        assert not flag()

    def test_a_mask_does_not_hide_an_overflow_beside_it(self):
        assert (npu([1, 40000]) - INF).tolist() == [-MAX, -MAX]
        assert not flag()
        npu([1, 40000]).add_(npu([-INF, 40000]))
        assert flag()

    @use_chip("Ascend910A", strict=False)
    def test_complex_operand_with_a_real_result(self):
        assert npu([INF, 3 + 4j, 0], torch.complex64).abs().tolist() == [torch.finfo().max, 5, 0]
        assert not flag()

    def test_stored_bits_decide_classes_and_indices(self):
        stored = npu([MAX, INF, NAN])
        assert stored.isfinite().tolist() == [True, False, False]
        assert (stored * 2).isfinite().all()
        assert [each.item() for each in stored.max(0)] == [0, 2]
        assert [each.item() for each in stored[:2].max(0)] == [MAX, 1]

    def test_transfers_cast_on_the_host(self):
        assert torch.tensor([1e6]).to("npu", torch.float16).item() == INF
        assert npu([1e6], torch.float32).to("cpu", torch.float16).item() == INF
        assert npu([INF]).to("npu:1").item() == INF

    def test_only_written_elements_change(self):
        x = torch.full((4, 300), INF, dtype=torch.float16, device="npu")
        x[1:3, 10:200:3].mul_(2)
        expected = torch.full((4, 300), INF, dtype=torch.float16)
        expected[1:3, 10:200:3] = MAX
        assert_same(x, expected)

    @pytest.mark.parametrize(
        "update",
        [
            lambda x, i, v: x.index_add_(0, i, v),
            lambda x, i, v: x.scatter_add_(0, i, v),
            lambda x, i, v: x.index_put_((i,), v, accumulate=True),
            lambda x, i, v: x.put_(i, v, accumulate=True),
        ],
    )
    def test_indexed_updates_leave_the_rest(self, update):
        x = npu([INF, -INF, 40000, NAN])
        update(x, torch.tensor([1, 2]).npu(), npu([1, 40000]))
        assert_same(x, npu([INF, -MAX, MAX, NAN]))

    def test_running_statistics_saturate(self):
        norm = nn.BatchNorm1d(1).half().npu()
        norm(npu([[60000], [-60000]]))
        assert norm.running_var.item() == MAX

    def test_fused_optimizer_saturates(self):
        weight = npu([60000]).requires_grad_()
        weight.grad = npu([-60000])
        torch.optim.SGD([weight], lr=1, fused=True).step()
        assert (weight.item(), flag()) == (MAX, True)

    @pytest.mark.parametrize("values", [8, 4], ids=["flash", "decomposed"])
    def test_fused_attention_saturates_only_its_output(self, values):
        q, k, v = (torch.randn(3, 2, 2, 4, 8) * 200).half()
        v = v[..., :values]
        mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)  # The first row sees nothing.
        attend = nn.functional.scaled_dot_product_attention
        expected = attend(q.float(), k.float(), v.float(), mask).half()
        with use_chip("A2", saturate=True):
            assert_near(attend(q.npu(), k.npu(), v.npu(), mask.npu()), expected)
            assert not flag()

    def test_flag_is_sticky_and_per_card(self):
        """PaddlePaddle/Paddle#35144."""
        npu([40000]) + npu([40000])
        npu([1]) + npu([1])
        assert torch.npu.get_npu_overflow_flag()
        with torch.npu.device(1):
            assert not torch.npu.get_npu_overflow_flag()
        assert torch.npu.get_npu_overflow_flag()
        torch.npu.clear_npu_overflow_flag()
        assert not torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(("chip", "dtype"), [("910A", torch.float32), ("A2", torch.int32)])
def test_float_status(chip, dtype):
    with use_chip(chip, saturate=True):
        npu([12]).exp()
        status = torch_npu.npu_alloc_float_status(npu([0]))
        assert_same(status, torch.zeros(8))
        for _ in range(2):
            read = torch_npu.npu_get_float_status(status)
            assert_same(read, torch.tensor([1] + [0] * 7, dtype=dtype))
        assert (read is status) == (chip == "910A")
        assert torch_npu.npu_clear_float_status(status).tolist() == [0] * 8
        assert torch_npu.npu_get_float_status(status)[0] == 0
        with pytest.raises(RuntimeError, match="0 or 1"):
            torch_npu.npu_clear_float_status(status, 2)


def test_flag_api_in_inf_nan_mode():
    overflowed = npu([12]).exp()
    with pytest.raises(RuntimeError, match="do not have aclnn implementation"):
        torch_npu.npu_get_float_status(torch.zeros(8).npu())
    with use_chip("A2"):
        npu([12]).exp()
        assert torch_npu.npu_get_float_status(torch.zeros(8).npu())[0] == 0
    with pytest.raises(RuntimeError, match="please use npu_check_overflow"):
        torch.npu.get_npu_overflow_flag()
    with pytest.warns(UserWarning, match="clear_npu_overflow_flag is useless"):
        torch.npu.clear_npu_overflow_flag()
    check = torch.npu.utils.npu_check_overflow
    assert [check(x) for x in (overflowed, NAN, npu([MAX, MAX]), 1.0)] == [True, True, False, False]
    with pytest.raises(RuntimeError, match="Unsupported type"):
        check("1")


@pytest.mark.usefixtures("either_mode")
def test_nan_casts_to_integer_zero():
    assert npu([NAN, -2.5], torch.float32).int().tolist() == [0, -2]
