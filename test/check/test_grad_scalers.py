"""An overflow counts as caught only if its scaler recovers."""

import pytest
import torch

from npu_sim_tools import journal
from support import NAN, npu
from torch_npu_sim import Kind, trace, use_chip
from torch_npu_sim.tracing import session
from torch_npu_sim.tracing.collector import Listener

STUCK = [Kind.OVERFLOW, Kind.STUCK_GRAD_SCALER]


class Training:
    def __init__(self, stock, scale=4.0, **options):
        kind = torch.amp.GradScaler if stock else torch.npu.amp.GradScaler
        self.scaler = kind(*["npu"] * stock, scale, **options)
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


@pytest.fixture(params=[("950", False), ("950", True), ("910A", False), ("910A", True)], ids=str)
def stock(request):
    with use_chip(request.param[0]):
        yield request.param[1]


def kinds(findings):
    return sorted({finding.kind for finding in findings} - {Kind.SATURATED})


def test_scale_that_falls_to_zero(stock):
    training = Training(stock)
    with trace() as t:
        for _ in range(200):
            training.backward(training.weight.square().sum().sqrt() + training.weight.sum())
            training.finish()
    assert training.scaler.get_scale() == 0
    assert (kinds(t.findings), t.caught) == (STUCK, [])
    (stuck,) = (finding for finding in t.findings if finding.kind == Kind.STUCK_GRAD_SCALER)
    assert "skipped 200 steps" in stuck.detail
    assert stuck.location.source == "self.scaler.update()"


@pytest.mark.parametrize(
    ("steps", "healthy"),
    [("x", False), ("..xx", False), ("x.xxx", False), ("xxx.", True), (".xx.x", True)],
)
def test_scaler_must_recover(stock, steps, healthy):
    with trace() as t:
        Training(stock).run(steps)
    assert kinds(t.findings) == ([] if healthy else STUCK)
    assert bool(t.caught) == ("x." in steps)


@pytest.mark.parametrize(("growth", "steps"), [(2.0, ".."), (4.0, "...")])
def test_run_may_end_while_backing_off_from_growth(stock, growth, steps):
    training = Training(stock, 2.0**15, growth_factor=growth, growth_interval=1)
    with trace() as t:
        training.run(steps)
    assert training.scaler.get_scale() == 2**15
    assert (t.findings, kinds(t.caught)) == ([], [Kind.OVERFLOW])


def test_one_scalers_success_is_not_anothers(stock):
    broken, sound = Training(stock), Training(stock)
    with trace() as t:
        for _ in range(3):
            broken.run("x")
            sound.run(".")
    assert (kinds(t.findings), t.caught) == (STUCK, [])


def test_scaler_catches_its_overflow_after_anothers_update():
    late, early = Training(stock=True, scale=2.0**16), Training(stock=True)
    with trace() as t:
        for _ in range(2):
            late.backward(late.weight.half())
            early.run(".")
            late.finish()
    assert (t.findings, kinds(t.caught)) == ([], [Kind.OVERFLOW])


def test_steps_skipped_for_nan_in_the_data():
    training = Training(stock=True)
    with trace() as t:
        training.backward(training.weight * npu([NAN]))
        training.finish()
    assert kinds(t.findings) == [Kind.STUCK_GRAD_SCALER]


def test_journal_is_whole_after_every_event(tmp_path):
    """So a process may be killed at any moment. Nothing written is written again."""
    listener = Listener(journal.Writer(str(tmp_path)), stop_at_refusal=False)
    reader, training, written = journal.Reader(str(tmp_path)), Training(stock=True), b""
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
