"""An overflow counts as caught only if its scaler recovers."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from npu_sim_tools import journal
from support import NAN, npu
from torch_npu_sim import Kind, trace
from torch_npu_sim.tracing import session
from torch_npu_sim.tracing.collector import Listener

STUCK = [Kind.OVERFLOW, Kind.STUCK_GRAD_SCALER]


SCALERS = {
    "stock": functools.partial(torch.amp.GradScaler, "npu"),
    "npu": torch.npu.amp.GradScaler,
    "sharded": ShardedGradScaler,
}


class Training:
    def __init__(self, scaler="stock", scale=4.0, **options):
        self.scaler = SCALERS[scaler](init_scale=scale, **options)
        self.weight = torch.zeros(1, device="npu", requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weight], lr=0)

    def backward(self, loss):
        self.optimizer.zero_grad()
        self.scaler.scale(loss.float().sum()).backward()

    def finish(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def run(self, steps):
        """An x is a step whose gradient is infinite at any scale, and a dot an ordinary one."""
        for step in steps:
            self.backward(self.weight.half().sqrt() if step == "x" else self.weight.half())
            self.finish()


@pytest.fixture(scope="module")
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=SCALERS)
def scaler(request, either_mode, one_rank):
    return request.param


def kinds(findings):
    return sorted({finding.kind for finding in findings} - {Kind.SATURATED})


def test_scale_that_falls_to_zero(scaler):
    training = Training(scaler)
    with trace() as t:
        for _ in range(200):
            training.backward(training.weight.square().sum().sqrt() + training.weight.sum())
            training.finish()
    assert training.scaler.get_scale() == 0
    assert (kinds(t.findings), t.caught) == (STUCK, [])
    (stuck,) = (finding for finding in t.findings if finding.kind == Kind.STUCK_GRAD_SCALER)
    assert stuck.detail.endswith("no step of 200 succeeded, and the scale fell to 0")
    assert stuck.location.source == "self.scaler.update()"


def test_steps_that_succeed_only_because_no_gradient_is_left(scaler):
    training = Training(scaler)
    with trace() as t:
        training.run("x." * 30)
    assert training.scaler.get_scale() == 2**-28
    assert kinds(t.findings) == STUCK


def test_fp16_loss_that_overflows_when_scaled(scaler):
    training = Training(scaler, 2.0**12)
    with trace() as t:
        for _ in range(4):
            training.optimizer.zero_grad()
            training.scaler.scale((training.weight.half() + 1) * 100).backward()
            training.finish()
    assert training.scaler.get_scale() == 2**9
    assert (t.findings, kinds(t.caught)) == ([], [Kind.OVERFLOW])


@pytest.mark.parametrize(
    ("steps", "healthy"),
    [("x", False), ("..xx", False), ("x.xxx", False), ("xxx.", True), (".xx.x", True)],
)
def test_scaler_must_recover(scaler, steps, healthy):
    with trace() as t:
        Training(scaler).run(steps)
    assert kinds(t.findings) == ([] if healthy else STUCK)
    assert bool(t.caught) == ("x." in steps)


@pytest.mark.parametrize(("growth", "steps"), [(2.0, ".."), (4.0, "...")])
def test_run_may_end_while_backing_off_from_growth(scaler, growth, steps):
    training = Training(scaler, 2.0**15, growth_factor=growth, growth_interval=1)
    with trace() as t:
        training.run(steps)
    assert training.scaler.get_scale() == 2**15
    assert (t.findings, kinds(t.caught)) == ([], [Kind.OVERFLOW])


def test_one_scalers_success_is_not_anothers(scaler):
    broken, sound = Training(scaler), Training(scaler)
    with trace() as t:
        for _ in range(3):
            broken.run("x")
            sound.run(".")
    assert (kinds(t.findings), t.caught) == (STUCK, [])


def test_scaler_catches_its_overflow_after_anothers_update():
    late, early = Training(scale=2.0**16), Training()
    with trace() as t:
        for _ in range(2):
            late.backward(late.weight.half())
            early.run(".")
            late.finish()
    assert (t.findings, kinds(t.caught)) == ([], [Kind.OVERFLOW])


def test_steps_skipped_for_nan_in_the_data():
    training = Training()
    with trace() as t:
        training.backward(training.weight * npu([NAN]))
        training.finish()
    assert kinds(t.findings) == [Kind.STUCK_GRAD_SCALER]


def test_journal_is_whole_after_every_event(tmp_path):
    """So a process may be killed at any moment. Nothing written is written again."""
    listener = Listener(journal.Writer(str(tmp_path)), stop_at_refusal=False)
    reader, training, written = journal.Reader(str(tmp_path)), Training(), b""
    session.attach(listener)
    try:
        for step, failing, caught in zip("xx.xx", [1, 2, 0, 0, 2], [0, 0, 2, 3, 2], strict=True):
            training.run(step)
            report = reader.report()
            counts = [
                sum(finding.count for finding in findings if finding.kind == Kind.OVERFLOW)
                for findings in (report.findings, report.caught)
            ]
            assert counts == [failing, caught]
            (log,) = tmp_path.glob("*.log")
            assert log.read_bytes().startswith(written)
            written = log.read_bytes()
    finally:
        session.detach(listener)
    log.write_bytes(written + b'["first", {"ki')
    assert journal.Reader(str(tmp_path)).report() == report
