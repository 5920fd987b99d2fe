"""Ops that a card leaves to the CPU, and what `npu-sim ops` says of them all."""

import pytest
import torch

from npu_sim_tools import cli, ops
from support import INF, npu, run_code
from support.records import RECORDS
from torch_npu_sim import use_chip


def test_each_operator_warns_once():
    """The encoder layer is Ascend/pytorch#51."""
    done = run_code(
        """
        x = torch.ones(1, 3, 8).npu()
        for _ in range(2):
            x.lgamma(), x.lgamma_(), x.logcumsumexp(0), x.var(correction=0.5), x.var(), x.sinc()
            layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).npu().eval()
            torch.no_grad()(layer)(x)
        torch.nn.utils.parametrizations.weight_norm(layer.linear1)(x).sum().backward()
        torch.inverse(torch.eye(2).npu())
        with torch_npu_sim.use_chip("910A"):
            x.sinc()
        """,
        env={"PYTHONWARNINGS": "always"},
    )
    for op in ("lgamma.out", "_logcumsumexp", "_transformer_encoder_layer_fwd"):
        assert f"'aten::{op}' is not currently supported on the NPU backend" in done.stderr
    assert done.stderr.count("will fall back to run on the CPU") == 3
    assert all(f"kernel [{op}] is not supported by NPU" in done.stderr for op in ("var", "sinc"))
    assert done.stderr.count("is running on CPU") == 2


def test_the_fallback_can_be_forbidden():
    run_code(
        """
        import pytest
        x = torch.full((2,), 3.0).npu()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="'aten::lgamma.out' .* fallback is disabled"):
                x.lgamma_()
        assert x.exp().log().round().tolist() == [3, 3]
        """,
        env={"TORCH_NPU_FALLBACK_CPU_DISABLE": "1"},
    )


def test_the_cpu_neither_saturates_nor_refuses():
    with use_chip("910A"):
        for dtype in (torch.float16, torch.bfloat16):
            assert npu([0], dtype).lgamma().item() == INF
            assert npu([INF], dtype).fmax(npu([0], dtype)).item() == INF
        assert torch.ones([1] * 9).npu().lgamma().item() == 0
        assert not torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    ("typed", "phrases"),
    [
        (
            "torch.relu_",
            ["A2, A3", "kernel aclnnRelu", "self: u8 i8 i32 i64 f16 bf16 f32", "ops-nn/"],
        ),
        ("aten::max.dim", ["JIT kernel", "self: bool i32 i64"]),
        ("F.conv2d", ["aclnnConvolution"]),
        ("torch.linalg.eig", ["falls back to the CPU"]),
        ("torch_npu.npu_rotary_mul", ["896"]),
        ("lstm_cell", ["A5 (950): refused"]),
    ],
)
def test_ops_command(typed, phrases, capsys):
    assert cli.main(["ops", typed]) == 0
    shown = capsys.readouterr().out
    assert all(phrase in shown for phrase in phrases), shown


def test_ops_command_knows_every_record_and_suggests_names(capsys):
    for key in RECORDS:
        assert key.startswith(("*", "npu_sim")) or "source: " in ops.describe(key)
    with pytest.raises(SystemExit):
        cli.main(["ops", "adcmul"])
    assert "Did you mean addcmul" in capsys.readouterr().err
