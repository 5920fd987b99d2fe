"""Calls that the CPU runs and a chip refuses, from the checks in the vendor's aclnn sources."""

# ruff: noqa: E501

import pytest
import torch
from torch.nn import functional as F

from torch_npu_sim import use_chip

aten = torch.ops.aten
HALF, BF16, F64, I64 = torch.float16, torch.bfloat16, torch.float64, torch.int64


def backward(function, x):
    function(x.requires_grad_()).sum().backward()


# `t` makes a tensor of ones, and each call is refused for its first number and runs for its second.
# fmt: off
CASES = [
    ("A2", "dilation only support 1", lambda t, n: F.max_pool2d(t(1, 1, 6, 6), 2, dilation=n), 2, 1),
    ("A2", "greater than 0", lambda t, n: F.adaptive_avg_pool2d(t(1, 1, 4, 4), (n, 2)), 0, 1),
    ("A2", "batch is empty", lambda t, n: F.adaptive_avg_pool3d(t(n, 1, 4, 4, 4), 2), 0, 1),
    ("910A", "on 910A", lambda t, n: backward(lambda x: aten._adaptive_avg_pool3d(x, [n] * 3), t(1, 1, 4, 4, 4)), 2, 1),
    ("910A", "divisorOverride", lambda t, n: backward(lambda x: F.avg_pool2d(x, 2, divisor_override=n), t(1, 1, 4, 4)), 256, 255),
    ("950", "equal to self", lambda t, n: aten.max_unpool2d(t(1, 2, 2), t(1, 2, 2, dtype=I64), [n, 2]), 1, 2),
    ("A2", "Scale conflicts", lambda t, n: aten.upsample_linear1d(t(1, 1, 4), [n], False, 2.0), 6, 8),
    ("950", "cannot be negative", lambda t, n: aten.upsample_bilinear2d(t(1, 1, 2, 2), [4, 4], False, n, n), -2.0, 2.0),
    ("950", "too large", lambda t, n: backward(lambda x: F.interpolate(x, n, mode="nearest-exact"), t(1, 1, 1, 1)), 51, 50),
    ("950", "zero element", lambda t, n: F.pad(t(n, 2), (1, 1)), 0, 1),
    ("950", "bf16 only", lambda t, n: backward(lambda x: F.pad(x, [n] * 4, "reflect"), t(1, 9, 9, dtype=BF16)), 8, 7),
    ("950", "eps", lambda t, n: F.group_norm(t(2, 2), 1, eps=n), 0.0, 1e-5),
    ("950", "expected dtype", lambda t, n: F.group_norm(t(2, 2, dtype=HALF), 1, t(2, dtype=n)), torch.float32, HALF),
    ("A2", "8000", lambda t, n: backward(lambda x: F.group_norm(x, 1), t(2, n)), 8001, 8000),
    ("950", "Dim of weight", lambda t, n: F.batch_norm(t(2, 2), t(2), t(2), t(*n)), (1, 2), (2,)),
    ("950", "aclnnMatmul.*6 dimensions", lambda t, n: t(*[1] * n) @ t(1, 1), 7, 6),
    ("950", "both empty", lambda t, n: torch.baddbmm(t(1), t(n, 1, 1), t(n, 1, 1)), 0, 1),
    ("950", "unitriangular", lambda t, n: torch.triangular_solve(t(1, 1, dtype=F64), t(1, 1, dtype=F64), unitriangular=n), True, False),
    ("950", "same size", lambda t, n: aten.hardswish_backward(t(n), t(2)), 1, 2),
    ("950", "same dtype", lambda t, n: backward(lambda x: F.mse_loss(x, t(2, dtype=n)), t(2)), HALF, torch.float32),
    ("950", "scale has to be", lambda t, n: aten.native_dropout_backward(t(2), t(2, dtype=torch.bool), n), 0.5, 2.0),
    ("950", "same number of dimensions", lambda t, n: t(2, 2).gather(0, t(*n, dtype=I64)), (0,), (0, 0)),
    ("950", "min must less", lambda t, n: aten.hardtanh(t(2), n, 1), 2, 1),
    ("950", "contiguous memory format", lambda t, n: t(1, n, 2, 2).contiguous(memory_format=torch.channels_last), 2, 1),
    ("950", "creating a npu tensor", lambda t, n: torch.empty(1, 2, 2, 2, device=t(1).device, memory_format=n), torch.channels_last, None),
    ("950", "preserve_format", lambda t, n: t(1).resize_as_(t(1, 2, 2, 2), memory_format=n), torch.channels_last, None),
    # Dtypes of other arguments than the first, and of other forms
    ("A2", "aclnnAdds.*DT_UINT64", lambda t, n: aten.add.Scalar(t(1, dtype=n), 1), torch.uint64, I64),
    ("A2", "aclnnMaximum.*Tensor other", lambda t, n: t(2).maximum(t(2, dtype=n)), torch.uint16, torch.int16),
    ("A2", "aclnnInplaceTanh.*DT_DOUBLE", lambda t, n: n(t(2, dtype=F64)), torch.tanh_, torch.tanh),
    ("A2", "aclnnConvolution.*DT_DOUBLE", lambda t, n: F.conv1d(t(1, 1, 1, dtype=n), t(1, 1, 1, dtype=n)), F64, HALF),
    ("A2", "aclnnInplaceOne.*DT_COMPLEX64", lambda t, n: torch.ones(2, dtype=n, device=t(1).device), torch.cfloat, F64),
    ("A2", "aclnnForeachSqrt.*DT_DOUBLE", lambda t, n: torch._foreach_sqrt([t(2, dtype=F64), t(2, dtype=n)]), F64, HALF),
    ("310B1", "can only be 4", lambda t, n: torch.convolution(t(*[1] * n), t(*[1] * n), None, [1], [0], [1], False, [0], 1), 5, 4),
    ("310P3", "aclnnReduceNansum", lambda t, n: n(t(2)), torch.nansum, torch.sum),
    ("310P3", "aclnnMatmul.*DT_INT64", lambda t, n: t(1, 1, dtype=n) @ t(1, 1, dtype=n), I64, HALF),
]
# fmt: on


def maker(device):
    return lambda *shape, dtype=None: torch.ones(shape, dtype=dtype).to(device)


@pytest.mark.usefixtures("switches")
@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize(("chip", "phrase", "call", "refused", "taken"), CASES)
def test_limit(chip, phrase, call, refused, taken):
    torch.npu.set_compile_mode(jit_compile=False)
    with use_chip(chip):
        with pytest.raises(RuntimeError, match=f"(?s){phrase}.*NPU_SIM_STRICT"):
            call(maker("npu"), refused)
        call(maker("npu"), taken)


@pytest.mark.usefixtures("switches")
def test_jit_mode_decides_which_lists_apply():
    x = maker("npu")(2, dtype=F64)
    with use_chip("310P3"):
        assert F.silu(x * 0).tolist() == [0, 0]
        with pytest.raises(RuntimeError, match="DT_DOUBLE"):
            x.sort(stable=True)  # It has no JIT kernel.
        torch.npu.set_compile_mode(jit_compile=False)
        with pytest.raises(RuntimeError, match="DT_DOUBLE"):
            F.silu(x)
    with pytest.warns(UserWarning, match="only support jit_compile=False"):
        torch.npu.set_compile_mode(jit_compile=True)
    assert torch.npu.is_jit_compile_false()


def test_ops_that_a_chip_lacks():
    cell, x = torch.nn.LSTMCell(2, 2).npu(), maker("npu")(1, 2)
    with use_chip("A2"):
        assert cell(x)[0].shape == (1, 2)
    with use_chip("950"), pytest.raises(RuntimeError, match="do not have aclnn implementation"):
        cell(x)
