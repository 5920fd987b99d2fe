"""What each chip refuses, and what it must not."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support import assert_near, assert_same, needs_torch, npu, run_code
from support.opinfo import tensors_in
from torch_npu_sim import use_chip


@pytest.mark.parametrize("chip", ["A2", "A3", "950"])
@pytest.mark.parametrize(
    ("call", "aclnn", "refused", "accepted"),
    [
        # From the dtype lists in the aclnn_*.cpp of each op, in hicann's ops-nn and ops-math.
        (torch.relu, "Relu", torch.float64, torch.int8),
        (torch.relu_, "InplaceRelu", torch.int16, torch.int64),
        (F.gelu, "Gelu", torch.float64, torch.bfloat16),
        (torch.neg, "Neg", torch.uint8, torch.complex64),
        (torch.sort, "Sort", torch.float64, torch.bool),
        (lambda x: x @ x, "Matmul", torch.int32, torch.float16),
        (lambda x: torch.mm(x, x, out=x.new_empty(0)), "Mm", torch.float64, torch.float32),
        (lambda x: x.max(0), "MaxDim", torch.int16, torch.int64),
        (lambda x: x.masked_fill(x != 1, 7), "InplaceMaskedFillScalar", torch.uint8, torch.int8),
        (lambda x: x[0].dot(x[1]), "Dot", torch.int64, torch.int32),
    ],
)
def test_dtype_lists(chip, call, aclnn, refused, accepted):
    x = torch.tensor([[1, 0], [3, 2]])
    with use_chip(chip):
        with pytest.raises(RuntimeError, match=f"call aclnn{aclnn} failed, detail:EZ1001"):
            call(x.to(refused).npu())
        assert_near(
            tuple(tensors_in(call(x.to(accepted).npu()))), tuple(tensors_in(call(x.to(accepted))))
        )


@pytest.mark.parametrize("chip", ["A2", "950"])
def test_what_the_chip_runs_and_the_cpu_does_not(chip):
    with use_chip(chip):
        assert_same(torch.histc(npu([0, 1, 1], torch.int64), 2, 0, 1), torch.tensor([1, 2]))
        assert_same(npu([True, False], torch.bool).abs(), torch.tensor([True, False]))
        assert (npu([1, 0], torch.bool) // npu([1, 1], torch.bool)).tolist() == [True, False]
        assert_same(npu([3, -4], torch.int32).frac(), torch.tensor([0, 0]).int())
        assert_same(F.hardsigmoid(npu([-5, 5], torch.int32)), torch.tensor([0, 1]).int())


@needs_torch("2.8")
@pytest.mark.parametrize("chip", ["A2", "950"])
def test_products_with_a_wider_result(chip):
    half = torch.full((2, 2), 300.0).half().npu()
    with use_chip(chip):
        for product, expected in (
            (torch.mm(half, half, torch.float32), 180000),
            (torch.bmm(half[None], half[None], torch.float32)[0], 180000),
            (torch.addmm(half, half, half, torch.float32, beta=2, alpha=3), 540600),
            (torch.baddbmm(half, half[None], half[None], torch.float32)[0], 180300),
        ):
            assert_same(product, torch.full((2, 2), float(expected)))


def test_the_vendors_own_derivative_is_not_refused():
    host = torch.randn(3, 4, requires_grad=True)
    with use_chip("A2"):
        grads = [torch.autograd.grad(x.renorm(2, 0, 1).sum(), host) for x in (host.npu(), host)]
    assert_near(*grads)


def test_bf16_on_910a():
    """hiyouga/LlamaFactory#4165."""
    with use_chip("910A"):
        with pytest.raises(RuntimeError) as caught:
            torch.arange(4, device="npu").bfloat16()
        x = npu([1, 2], torch.bfloat16)
        assert torch.empty_like(x).copy_(x.clone().view(2)).tolist() == [1, 2]
        for use in (x.exp, x.float, x.zero_, x.isnan, lambda: npu([1]).sum(dtype=x.dtype)):
            with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
                use()
        assert x.tolist() == [1, 2]
    for phrase in ("call aclnnCast failed", "EZ1001", "Ascend910A", "NPU_SIM_STRICT=0"):
        assert phrase in str(caught.value)
    assert "self not implemented for DT_BFLOAT16, should be in dtype support list [" in str(
        caught.value
    )
    with use_chip("A2"):
        assert torch.arange(4, device="npu").bfloat16().tolist() == [0, 1, 2, 3]


def test_fp8_only_on_the_950():
    x = npu([1, 2])
    stored = x.to(torch.float8_e4m3fn)
    assert stored.float().tolist() == [1, 2]
    with use_chip("A3"):
        stored.clone()
        for use in (stored.float, lambda: x.to(torch.float8_e5m2), lambda: stored.flip(0)):
            with pytest.raises(RuntimeError, match="DT_FLOAT8"):
                use()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_composite_rows(mode):
    """Includes huggingface/diffusers#10428."""
    with use_chip("A2"), mode():
        x = npu([1, 2], torch.float64)
        for use in (lambda: x.repeat_interleave(2), lambda: F.kl_div(x, x, reduction="sum")):
            with pytest.raises(RuntimeError, match="DT_DOUBLE"):
                use()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.fftshift(x),
        lambda x: torch.gru(
            x[None], x[None], [x.repeat(3, 1)] * 2, False, 1, 0, True, False, False
        ),
    ],
)
def test_steps_inside_one_chip_kernel_are_not_refused(function):
    """Each is built from roll or mm, which A2 refuses in float64."""
    results = []
    with use_chip("A2"):
        for device in ("npu", "cpu"):
            x = (torch.eye(3, dtype=torch.float64) + 0.5).to(device)
            results.append(tensors_in(function(x)))
    assert_near(*results)


def test_backward_of_one_chip_kernel_is_not_refused():
    x = npu([1, 2, 3], torch.float64).requires_grad_()
    torch.fft.fftshift(x)[0].backward()
    assert x.grad.tolist() == [0, 0, 1]


def test_lists_say_nothing_of_empty_tensors_host_values_or_jit_kernels():
    x = npu([-1, 2], torch.float64)
    assert x[:0].relu().shape == (0,)
    assert npu([3, 4], torch.int32).fmod(torch.tensor(2).short()).tolist() == [1, 0]
    with use_chip("910A"):
        assert x.relu().tolist() == [0, 2]


def test_rank_limit():
    x = torch.ones([2] * 9).npu()
    assert x.clone().view(-1).sum().item() == 512
    for use in (lambda: x.add_(1), x.max, x.half, x.transpose(0, 1).contiguous):
        with pytest.raises(RuntimeError, match="cannot be larger than 8 dimensions"):
            use()
    assert_same(x.cpu(), torch.ones([2] * 9))


def test_memory_formats():
    for move in (torch.ones(2, 2, 2, 2).npu().to, nn.Conv2d(2, 2, 2).npu().to):
        with pytest.raises(RuntimeError, match="Only contiguous_format or preserve_format"):
            move(memory_format=torch.channels_last)


def test_float64_cast_gives_float32_with_one_warning():
    done = run_code(
        """
        x = torch.ones(2, device="npu")
        assert x.double().dtype == x.half().to(torch.float64).dtype == torch.float32
        kept = x.to("npu", torch.float64), x.cpu().double().npu(), x.new_ones(1, dtype=torch.double)
        assert {tensor.dtype for tensor in kept} == {torch.float64}
        scale = kept[2][0].requires_grad_()
        (x * scale).sum().backward()
        assert scale.grad.dtype == torch.float64
        """,
        env={"PYTHONWARNINGS": "always"},
    )
    assert done.stderr.count("Device do not support double dtype now") == 1
    assert "csrc/aten/storage/copy.cpp" in done.stderr
    assert "Triggered internally at /" not in done.stderr


def test_strict_false_lifts_all():
    with use_chip("910A", strict=False):
        x = torch.ones([1] * 9, device="npu").bfloat16().double()
        assert x.dtype == torch.float64
        assert torch.ones(2, 2, 2, 2).npu().to(memory_format=torch.channels_last).stride(1) == 1
    with use_chip("A2", strict=False):
        assert x.relu().item() == 1


@pytest.mark.usefixtures("on_a2")
@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
def test_the_gradient_of_one_kernel_is_not_refused_for_its_steps_dtypes():
    """Its input is complex and its result is not."""

    def gradient(x):
        window = torch.ones(8, device=x.device)
        y = torch.stft(x.requires_grad_(), 8, window=window, center=False, return_complex=False)
        return torch.autograd.grad(y.square().sum(), x)[0].cpu()

    x = torch.randn(32, dtype=torch.complex64)
    torch.testing.assert_close(gradient(x.npu()), gradient(x))
