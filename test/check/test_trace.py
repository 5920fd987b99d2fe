"""`torch_npu_sim.trace()`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from npu_sim_tools.findings import Magnitudes
from support import INF, assert_same, npu
from support.models import MaskedTransformer, train_masked_transformer
from torch_npu_sim import Kind, trace, use_chip


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(*(nn.Linear(1, 2**i, bias=False) for i in (0, 1)))
        for stage in self.stages:
            nn.init.constant_(stage.weight, 100)

    def forward(self, x):
        return self.stages(x)


@pytest.mark.parametrize("chip", ["Ascend910A", "Ascend950"])
def test_overflow_is_found_once_with_its_place(chip):
    model = Amplifier().half().npu()
    with use_chip(chip), trace() as t:
        for _ in range(3):
            model(npu([[1], [-10]])).relu()
    (finding,) = t.findings
    assert (finding.kind, finding.chip, finding.op, finding.count) == (Kind.OVERFLOW, chip, "mm", 3)
    assert (finding.dtype, finding.shape, finding.elements) == ("float16", (2, 2), 2)
    assert (finding.input_range, finding.saturated) == ((-1000, 100), chip == "Ascend910A")
    assert (finding.location.file, finding.location.source) == (__file__, "return self.stages(x)")
    assert finding.library.file.endswith("linear.py")
    assert finding.module == "Amplifier.stages.1"
    assert t.magnitudes.by_module == {
        "Amplifier.stages.0": [1000] * 3,
        "Amplifier.stages.1": [65504] * 3,
    }


def test_backward_op_points_to_its_forward_line():
    x = npu([0]).requires_grad_()
    with trace() as t:
        root = x.sqrt()
        (root + 1).backward()
    (finding,) = t.findings
    assert (finding.backward, finding.location.source) == (True, "root = x.sqrt()")


def test_saturating_an_operands_infinity():
    with use_chip("910A"), trace() as t:
        npu([INF, 1]).mul_(2)
        npu([-INF, 1]).mul_(2)
        npu([-INF, -40000]).mul_(2)
    found = [(f.kind, f.elements, f.input_range) for f in t.findings]
    assert found == [(Kind.SATURATED, 1, (1, 1)), (Kind.OVERFLOW, 1, (-40000, -40000))]


def test_every_refusal_is_listed_and_the_program_goes_on():
    with use_chip("910A"), trace() as t:
        x = npu([1, 2]).bfloat16()
        total = x.sum()
        nn.Linear(1, 1).npu().double()
    assert total.item() == 3
    found = [(f.kind, f.op) for f in t.findings]
    assert found == [(Kind.REFUSED, "cast"), (Kind.REFUSED, "sum"), (Kind.FLOAT64, "to")]
    assert t.findings[2].location.source == "nn.Linear(1, 1).npu().double()"


@pytest.mark.usefixtures("on_910a")
@pytest.mark.parametrize("stop", [False, True])
def test_run_leaves_the_chips_path_unless_it_stops_at_a_refusal(stop):
    def narrow():
        try:
            return torch.ones(1).npu().bfloat16().sum()
        except RuntimeError:
            return torch.ones(1).npu().half()

    with trace(stop_at_refusal=stop) as t, trace(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(narrow).result().dtype == (torch.float16 if stop else torch.bfloat16)
    found = [(f.op, f.raised) for f in t.findings]
    assert found == ([("cast", True)] if stop else [("cast", False), ("sum", False)])
    assert t.left_chip_path == (None if stop else t.findings[0])


def test_only_device_ops_count_as_using_it():
    x = npu([1])
    with trace() as outer:
        x + 1
        with trace() as inner:
            torch.ones(1) + 1
    assert (outer.used_device, inner.used_device) == (True, False)


def test_memory_against_capacity():
    with trace() as t:
        torch.empty(2**30, dtype=torch.uint8, device="npu:1")
        torch.npu.reset_peak_memory_stats(1)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**40, device="npu")
    assert 2**30 <= t.peak_memory < 2**30 + 2**20
    assert (t.capacity, t.findings[0].kind) == (torch.npu.mem_get_info()[1], Kind.OUT_OF_MEMORY)


@pytest.mark.parametrize(
    ("chip", "saturate", "stock"),
    [("910A", True, False), ("A2", True, False), ("950", False, False), ("950", False, True)],
)
def test_healthy_training_has_no_findings_and_the_same_results(chip, saturate, stock):
    def train():
        torch.manual_seed(0)
        scaler = (
            torch.amp.GradScaler("npu", 2.0**22) if stock else torch.npu.amp.GradScaler(2.0**22)
        )
        with use_chip(chip, saturate):
            return train_masked_transformer(MaskedTransformer().npu(), scaler, steps=12)

    with trace() as t:
        traced = train()
    assert t.findings == []
    assert t.caught
    assert 1 < max(max(peaks) for peaks in t.magnitudes.by_module.values()) < 1000
    assert_same(traced, train())


@pytest.mark.usefixtures("on_910a")
def test_stock_scaler_skips_every_step_when_masks_raise_the_flag():
    with trace() as t:
        train_masked_transformer(MaskedTransformer().npu(), torch.amp.GradScaler("npu", 8.0), 3)
    assert [finding.kind for finding in t.findings] == [Kind.STUCK_GRAD_SCALER]


@pytest.mark.usefixtures("on_910a")
def test_stock_scaler_with_two_optimizers():
    for scaler, expected in (
        (torch.amp.GradScaler("npu"), [Kind.STOCK_GRAD_SCALER]),
        (torch.npu.amp.GradScaler(), []),
    ):
        weights = [torch.ones(1, device="npu", requires_grad=True) for _ in range(2)]
        with trace() as t:
            scaler.scale(sum(weights)).backward()
            for optimizer in [torch.optim.SGD([weight]) for weight in weights]:
                scaler.step(optimizer)
            scaler.update()
        assert [finding.kind for finding in t.findings] == expected


def test_traces_nest_and_end():
    with trace() as outer:
        npu([12]).exp()
        with trace() as inner:
            npu([-1]).log()
    npu([-1]).sqrt()
    assert [[f.op for f in t.findings] for t in (outer, inner)] == [["exp", "log"], ["log"]]
    assert not nn.modules.module._global_forward_hooks


def test_magnitudes_stay_bounded():
    magnitudes = Magnitudes()
    for step in range(1, 5001):
        magnitudes.add({"layer": step})
        magnitudes.end_step()
    assert magnitudes.by_module["layer"] == [*range(32, 5000, 32), 5000]
