"""What each chip refuses, and what it must not."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from npu_sim_tools._native import all_op_dtypes
from support import assert_near, assert_same, npu, run_code
from support.opinfo import tensors_in
from torch_npu_sim import use_chip

aten = torch.ops.aten
DTYPES = {
    "bool": torch.bool, "u8": torch.uint8, "i8": torch.int8, "i16": torch.int16,
    "i32": torch.int32, "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16,
    "f32": torch.float32, "f64": torch.float64, "c64": torch.complex64, "c128": torch.complex128,
}  # fmt: skip


def placeholder(argument, dtype):
    """A value of the right type. Refusals come first, so it need not make sense."""
    kind = str(argument.type)
    is_selector = argument.name in ("index", "indices", "mask", "repeats")
    tensor = torch.zeros(2, 2, dtype=torch.int64 if is_selector else dtype).npu()
    if "Tensor" in kind:
        return [tensor] if kind.startswith("List") else tensor
    if argument.has_default_value():
        return argument.default_value
    return {"int": 1, "float": 1.0, "bool": False, "number": 1, "List[int]": [1]}.get(kind)


@pytest.mark.parametrize("row", all_op_dtypes(), ids=lambda row: row.aten_op)
@pytest.mark.filterwarnings("ignore")
def test_each_row_refuses_exactly_the_unlisted_dtypes(row):
    name, _, overload = row.aten_op.partition(".")
    op = getattr(getattr(aten, name), overload or "default")
    for chip, accepted in (("A2", row.a2_a3), ("A3", row.a2_a3), ("950", row.a950)):
        assert set(accepted) <= set(DTYPES)
        refused = set()
        for code, dtype in DTYPES.items():
            values = {a.name: placeholder(a, dtype) for a in op._schema.arguments}
            if name.startswith("nll_loss"):
                values["target"] = values["target"].cpu().real.long().npu()
            args = [values.pop(a.name) for a in op._schema.arguments if not a.kwarg_only]
            try:
                with use_chip(chip):
                    op(*args, **values)
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                if f"call {row.aclnn_op} failed, detail:EZ1001" in str(error):
                    refused.add(code)
        assert refused == set(DTYPES) - set(accepted)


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
        lambda x: x.gather(1, x.argsort()),
        lambda x: torch.fft.fftshift(x),
        lambda x: torch.cdist(x.repeat(10, 1), x + 1),
        lambda x: torch.gru(
            x[None], x[None], [x.repeat(3, 1)] * 2, False, 1, 0, True, False, False
        ),
        lambda x: torch.linalg.pinv(x),
        lambda x: torch.special.entr(x).nanmedian(),
        lambda x: torch.bilinear(x, x, x[None]),
    ],
)
def test_steps_inside_one_chip_kernel_are_not_refused(function):
    """Each is built from sort, roll or mm, which A2 refuses in float64."""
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


def test_lists_say_nothing_of_other_forms():
    x = npu([1, 2], torch.float64)
    x[:0].relu(), x.clone().relu_(), x.cpu().short().npu().fmod(2)
    with use_chip("910A"):
        assert x.relu().tolist() == [1, 2]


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


def test_strict_false_lifts_all():
    with use_chip("910A", strict=False):
        x = torch.ones([1] * 9, device="npu").bfloat16().double()
        assert x.dtype == torch.float64
        assert torch.ones(2, 2, 2, 2).npu().to(memory_format=torch.channels_last).stride(1) == 1
    with use_chip("A2", strict=False):
        assert x.relu().item() == 1
