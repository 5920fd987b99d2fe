"""Where a chip's values, dtypes or strides are not the CPU's. docs/ops.md has sources."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from support import INF, NAN, assert_near, assert_same, npu, run_code
from torch_npu_sim import Kind, trace, use_chip

pytestmark = pytest.mark.usefixtures("switches")


def f32(values):
    return npu(values, torch.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: x.exp(),
        lambda x: x == 0,
        lambda x: x.isnan(),
        lambda x: x.clamp(min=0),
        lambda x: x.maximum(x),
        lambda x: x.sort(1).values,
        lambda x: x.argsort(1),
        lambda x: x[:, torch.tensor([1, 0])],
        lambda x: x[:, :1] * 2,
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.where(x > 0, x, 0),
        lambda x: F.conv2d(x, x.new_ones(2, 3, 1, 1)),
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: torch.linalg.qr(x).Q,
        lambda x: x.to(torch.cfloat) * 2,
        lambda x: x.clone(memory_format=torch.channels_last),
        lambda x: torch.zeros_like(x, memory_format=torch.channels_last),
    ],
)
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (1, 3, 2, 0)])
def test_results_are_row_major(function, order):
    host = torch.randint(-9, 9, (2, 4, 5, 3)).float().permute(order)
    result = function(host.npu())
    assert result.stride() == torch.empty(result.shape).stride()
    assert_near(result, function(host))


@pytest.mark.parametrize(
    "function",
    [
        torch.clone,
        torch.Tensor.half,
        torch.ones_like,
        torch.relu_,
        F.gelu,
        torch.lgamma,
        torch.isposinf,
    ],
)
def test_copies_and_host_ops_keep_strides(function):
    assert function(torch.rand(2, 3).t().npu()).stride() == (1, 3)


def test_view_fails_where_it_does_on_the_card():
    q = torch.randn(2, 4, 3, 8).npu().transpose(1, 2)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        F.scaled_dot_product_attention(q, q, q).transpose(1, 2).view(2, 4, 24)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_graphs_expect_row_major_results(dynamic):
    def function(x):
        q = x.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).reshape(-1)
        return mixed + (q * 2).transpose(1, 2).reshape(-1)

    host = torch.randn(2, 4, 3, 8, requires_grad=True)
    compiled = torch.compile(function, backend="aot_eager", dynamic=dynamic)
    results = compiled(host.npu()), function(host)
    assert_near(*results)
    assert_near(*(torch.autograd.grad(result.square().sum(), host) for result in results))


def with_mantissa(tensor, bits):
    fraction, exponent = np.frexp(tensor.detach().double().numpy())
    steps = np.trunc(np.ldexp(fraction, bits + 1) + np.copysign(0.5, fraction))
    return torch.from_numpy(np.ldexp(steps, exponent - bits - 1))


@pytest.mark.parametrize(("chip", "bits"), [("A2", 11), ("A3", 11), ("950", 10)])
def test_convolution_rounds_its_operands_to_hf32(chip, bits):
    host = torch.randn(2, 3, 40, 40), torch.randn(4, 3, 3, 3), torch.randn(2, 4, 38, 38)
    bias = torch.randn(4)

    def run(x, weight, grad):
        leaves = x.requires_grad_(), weight.requires_grad_()
        result = F.conv2d(*leaves, bias.to(x))
        return [t.cpu().float() for t in (result, *torch.autograd.grad(result, leaves, grad))]

    with use_chip(chip):
        near = {"rtol": 1e-5, "atol": 2e-4}
        assert_near(
            run(*(t.npu() for t in host)), run(*(with_mantissa(t, bits) for t in host)), **near
        )
        assert F.conv1d(f32([[[1 + 2**-13]]]), f32([[[1]]])).item() == 1
        assert_same(F.conv1d(f32([[[NAN, -INF]]]), f32([[[1]]])), torch.tensor([[[NAN, -INF]]]))
        torch.npu.conv.allow_hf32 = False
        assert not torch.npu.aclnn.allow_hf32
        assert_near(run(*(t.npu() for t in host)), run(*(t.double() for t in host)), **near)


def test_matmul_switches():
    def product():
        return (f32([[1 + 3 * 2**-13], [1e5]]) @ f32([[1]])).flatten().tolist()

    with use_chip("A2"):
        assert product() == [1 + 3 * 2**-13, 1e5]
        torch.npu.matmul.allow_hf32 = True
        assert product() == [1 + 2**-11, 1e5]
        torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_FP16
        assert product() == [1, INF]
        torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.KEEP_DTYPE
        assert product() == [1 + 3 * 2**-13, 1e5]
    with pytest.raises(TypeError, match="must be a bool"):
        torch.npu.conv.allow_hf32 = 0
    with pytest.raises(TypeError, match="CubeMathType"):
        torch.npu.matmul.cube_math_type = 1
    with pytest.raises(ValueError, match="must_keep_origin_dtype"):
        torch.npu.set_option({"ACL_PRECISION_MODE": "force_fp32"})


@pytest.mark.parametrize("chip", ["910A", "310P3"])
@pytest.mark.parametrize(
    "product",
    [
        torch.matmul,
        lambda x, one: x @ one[0],
        lambda x, one: x[None] @ one[None],
        lambda x, one: F.linear(x, one, one[0] * 0),
        lambda x, one: F.conv1d(x[None].mT, one[None]),
    ],
)
def test_old_chips_multiply_fp32_as_fp16(chip, product):
    with use_chip(chip):
        assert product(f32([[2049], [1e-8]]), f32([[1]])).flatten().tolist() == [2048, 0]
        assert not torch.npu.get_npu_overflow_flag()
        with trace() as traced:
            result = product(f32([[1e5]]), f32([[1]]))
        assert (result.dtype, result.item()) == (torch.float32, 65504)
        assert torch.npu.get_npu_overflow_flag()
        assert [(f.kind, f.dtype) for f in traced.findings] == [(Kind.OVERFLOW, "float16")]


def test_old_chips_keep_the_fp32_sum_and_refuse_fp32_operands_on_request():
    with use_chip("910A"):
        assert (f32([[6e4, 6e4]]) @ f32([[1], [1]])).item() == 12e4
        assert (f32([1e5]) @ f32([1])).item() == 1e5
        torch.npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})
        torch.npu.set_compile_mode(jit_compile=False)
        with pytest.raises(RuntimeError, match="does not support bf16 / fp32"):
            f32([[1]]) @ f32([[1]])


@pytest.mark.parametrize(
    ("chip", "compatible", "form"),
    [("910A", False, "tanh"), ("A2", False, "tanh"), ("A2", True, "none"), ("950", False, "none")],
)
def test_gelu(chip, compatible, form):
    torch.npu.use_compatible_impl(compatible)
    assert torch.npu.are_compatible_impl_enabled() == compatible
    host = torch.linspace(-3, 3, 13, requires_grad=True)
    with use_chip(chip):
        results = F.gelu(host.npu()), F.gelu(host, approximate=form)
        assert_near(*results)
        assert_near(*(torch.autograd.grad(result.sum(), host) for result in results))


def test_compatible_mode_from_the_environment():
    code = "assert torch.npu.are_compatible_impl_enabled()"
    run_code(code, env={"TORCH_NPU_USE_COMPATIBLE_IMPL": "1"})


@pytest.mark.parametrize("window", [1, 2, (1, 2), 3])
@pytest.mark.parametrize("chip", ["A2", "950"])
def test_max_pool_indices(chip, window):
    host = torch.randn(2, 3, 20, 20, requires_grad=True)
    expected, places = F.max_pool2d(host, window, return_indices=True)
    with use_chip(chip):
        pooled, indices = F.max_pool2d(host.npu(), window, return_indices=True)
        assert_same(*(torch.autograd.grad(t.square().sum(), host) for t in (pooled, expected)))
        assert F.max_pool3d(host.npu(), 1, return_indices=True)[1].dtype == torch.int32
        if chip == "950":
            assert_same(indices, places.int())
            unpool = torch.ops.aten.max_unpool2d
            assert_same(unpool(pooled, indices, [20, 20]), unpool(expected, places, [20, 20]))
        else:
            columns = 32 * (-(-places[0, 0].numel() // 16) + 1)
            rows = np.prod(np.broadcast_to(window, 2))
            assert (indices.dtype, indices.shape) == (torch.int8, (2, 3, rows, columns))
            with pytest.raises(RuntimeError, match="DT_INT8"):
                F.max_unpool2d(pooled, torch.zeros_like(pooled, dtype=torch.int8), window)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("target", [torch.int32, torch.int64])
def test_casts_to_integers_saturate(source, target):
    limits = torch.iinfo(target)
    values = npu([1e30, INF, -1e30, -INF, NAN, -2.5, limits.max + 1.0], source)
    assert values.to(target).tolist() == [*[limits.max] * 2, *[limits.min] * 2, 0, -2, limits.max]
    assert npu([INF, 7]).to(target).tolist() == [limits.max, 7]


def test_non_blocking_transfers_cast_on_the_card():
    large = torch.tensor([1e5])
    with use_chip("A2", saturate=True):
        assert large.to("npu", torch.half).item() == INF
        assert large.to("npu", torch.half, non_blocking=True).item() == 65504
        assert large.npu().to("cpu", torch.half, non_blocking=True).item() == 65504
    with use_chip("910A"):
        assert large.to("npu", torch.half, non_blocking=True).item() == INF
        torch.npu.set_compile_mode(jit_compile=False)
        with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
            large.bfloat16().to("npu", torch.half, non_blocking=True)


def test_mixed_products_have_the_first_operands_dtype():
    left, right = torch.randn(2, 3, 4).half(), torch.randn(4, 5)
    exact = left.float() @ right
    assert_near(left.npu() @ right.npu(), exact.half())
    assert_near(right.t().npu() @ left.mT.npu(), exact.mT)
    assert_near(left[0].npu().mm(right.npu()), exact[0].half())
    assert_near(torch.addmm(f32([1]), left[0].npu(), right.npu()), exact[0] + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.Tensor.add_, torch.Tensor.sub_])
def test_a_scaled_sum_rounds_once(op, dtype):
    x, y = torch.randint(-99, 99, (2, 200)).to(dtype)
    alpha = 1 + 2**-4 + 2**-12  # The sum is exact in fp32.
    assert_same(op(x.npu(), y.npu(), alpha=alpha), op(x.float(), y.float(), alpha=alpha).to(dtype))
    assert_same(op(x.npu(), alpha), op(x.float(), alpha).to(dtype))


@pytest.mark.parametrize("op", [torch._softmax, torch._log_softmax])
def test_softmax_from_half_to_float(op):
    x = torch.randn(3, 5).half().requires_grad_()
    results = op(x.npu(), 1, True), op(x.float(), 1, False)
    assert_near(*results)
    assert_near(*(torch.autograd.grad(result.square().sum(), x) for result in results))


def test_long_16_bit_reductions_round_once():
    ones, classes = torch.ones(5000, 2).half(), torch.zeros(5000).long()
    assert F.nll_loss(ones.npu() / 3, classes.npu()).item() == -(ones / 3)[0, 0].item()
    factors = (1 + torch.rand(15, 64)).half()
    assert_same(factors.npu().prod(0, dtype=torch.half), factors.float().prod(0).half())
    bias = torch.zeros(2).half().npu().requires_grad_()
    F.layer_norm(ones.npu(), [2], None, bias).sum().backward()
    assert bias.grad.tolist() == [5000, 5000]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_repeated_rows_are_summed_in_fp32(dtype):
    rows, terms = torch.tensor([1, 3] * 3000 + [0]), torch.ones(6001, 2)
    table = torch.ones(5, 2)
    expected = table.index_add(0, rows, terms, alpha=2).to(dtype)
    for add in (torch.Tensor.index_add, torch.Tensor.index_add_):
        assert_same(
            add(table.to(dtype).npu(), 0, rows.npu(), terms.to(dtype).npu(), alpha=2), expected
        )
    backward = torch.ops.aten.embedding_dense_backward
    for options in ((5, 3, False), (5, -1, True)):
        expected = backward(terms, rows, *options).to(dtype)
        assert_same(backward(terms.to(dtype).npu(), rows.npu(), *options), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_unique_zeros(dtype):
    x = npu([2, 0.0, -1, -0.0, -3, 0.0], dtype)
    assert x.unique().tolist() == [-3, -1, 0, 2]
    with use_chip("A2"):
        values, counts = x.unique(return_counts=True)
    assert (values.tolist(), counts.tolist()) == ([-3, -1, 0, 0, 2], [1, 1, 1, 2, 1])


def test_small_differences():
    assert_same(
        F.one_hot(npu([5, 1, -1], torch.int32), 2), torch.tensor([[0, 0], [0, 1], [0, 0]]).int()
    )
    assert F.one_hot(npu([2], torch.int64)).tolist() == [[0, 0, 1]]
    sevens, divisors = npu([7, -7], torch.int64), npu([0, 4], torch.int64)
    assert (sevens % divisors).tolist() == [7, 1]
    assert (sevens % 0).tolist() == [7, -7]
    assert (9 % divisors).tolist() == [9, 1]
    assert sevens.remainder_(divisors).tolist() == [7, 1]
    flags = npu([True, False], torch.bool)
    assert_same(
        (flags**flags, flags**2, flags % 2),
        (torch.tensor([True, True]), *[torch.tensor([1, 0])] * 2),
    )
    assert_same((flags - 1, f32([3]) - flags), (torch.tensor([0, -1]), torch.tensor([2.0, 3])))
    assert f32([-0.3, -0.0, -0.6]).round().signbit().tolist() == [False, False, True]


class TestAttention:
    @staticmethod
    def peak(*arguments, **options):
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        F.scaled_dot_product_attention(*arguments, **options)
        return torch.npu.max_memory_allocated() - before

    @pytest.mark.parametrize(
        ("chip", "size", "mask", "fused"),
        [
            ("A2", 8, None, True),
            ("A2", 8, torch.bool, True),
            ("A2", 8, torch.float32, False),
            ("A2", 6, None, False),
            ("910A", 8, None, False),
        ],
    )
    def test_only_the_fused_kernel_spares_the_scores(self, chip, size, mask, fused):
        q = torch.randn(1, 8, 256, size).npu()
        mask = mask and torch.ones(256, 256, dtype=mask).npu()
        with use_chip(chip), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert (self.peak(q, q, q, mask) < 8 * 256 * 256 * 4) == fused

    def test_errors(self):
        q, mask = torch.ones(1, 1, 2, 8).half().npu(), torch.ones(2, 2).npu()
        with pytest.raises(
            RuntimeError, match="attn_mask dtype to be bool or to match query dtype"
        ):
            F.scaled_dot_product_attention(q, q, q, mask)
        with pytest.raises(RuntimeError, match="attn_mask should be none when is_causal is true"):
            F.scaled_dot_product_attention(q, q, q, mask.bool(), is_causal=True)

    @pytest.mark.parametrize("chip", ["A2", "910A"])
    def test_grouped_heads_need_no_flag_on_the_fused_kernel(self, chip):
        q, k = torch.randn(1, 4, 4, 8), torch.randn(1, 2, 4, 8)
        fails = pytest.raises(RuntimeError, match="must match the size")
        with use_chip(chip), fails if chip == "910A" else contextlib.nullcontext():
            assert_near(
                F.scaled_dot_product_attention(q.npu(), k.npu(), k.npu()),
                F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
            )

    @pytest.mark.parametrize("queries", [1, 2])
    def test_a_fully_masked_row(self, queries):
        q, k = torch.randn(1, 1, queries, 8), torch.randn(1, 1, 3, 8)
        result = F.scaled_dot_product_attention(
            q.npu(), k.npu(), k.npu(), npu([[0] * 3], torch.bool)
        )
        assert_near(result[0, 0, 0], k[0, 0].mean(0) * (queries == 1))
