"""What programs do around our patches to torch and our stand-ins for its names."""

import contextlib
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint

from support import assert_same, needs_torch, run_code


class FailsInBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        raise KeyError("mine")


def loss(x):
    return FailsInBackward.apply(x).sum()


def with_fake_tensors(x):
    with FakeTensorMode():
        loss(torch.ones(2, requires_grad=True)).backward()


def reentrant(x):
    checkpoint(loss, x.requires_grad_(), use_reentrant=True).backward()


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize(
    "differentiate",
    [grad(loss), grad(grad(loss)), vmap(grad(loss)), jacrev(loss), with_fake_tensors, reentrant],
)
def test_an_error_in_backward_arrives_as_it_is(differentiate, device):
    with pytest.raises(KeyError, match="mine"):
        differentiate(torch.ones(2, device=device))


def test_a_failed_backward_lets_go_of_its_graph():
    x = torch.ones(2, device="npu", requires_grad=True)
    saved = torch.ones(2, device="npu")
    alive = weakref.ref(saved)
    with contextlib.suppress(KeyError):
        ((x * saved).sum() + loss(x)).backward()
    del saved
    assert alive() is None


@needs_torch("2.13")
def test_backward_stays_on_this_thread_after_the_compiler_patches_it():
    with torch.compiler._patch_engine_backward():
        pass
    x, threads = torch.ones(1, device="npu", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    (x * 2).backward()
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("card", [0, 1])
def test_lazy_modules_move(card):
    model = nn.Sequential(nn.LazyConv1d(2, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(1)).npu(card)
    x = torch.randn(2, 3, 4)
    y = model(x.npu(card))
    assert {value.device for value in model.state_dict().values()} == {torch.device("npu", card)}
    assert_same(y, model.cpu()(x), atol=1e-2)


def test_torchs_names_may_be_aliased_to_ours(monkeypatch):
    for name in ("Event", "Stream", "FloatTensor"):
        monkeypatch.setattr(torch, name, getattr(torch.npu, name))
    for name in {*torch.accelerator.__all__} & {*vars(torch.npu)}:
        monkeypatch.setattr(torch.accelerator, name, getattr(torch.npu, name))
    monkeypatch.setattr(torch, "autocast", torch.npu.amp.autocast)
    monkeypatch.setattr(torch.amp, "GradScaler", torch.npu.amp.GradScaler)
    event, stream = torch.Event(enable_timing=True), torch.Stream()
    with torch.npu.stream(stream):
        assert torch.accelerator.current_stream() == stream
        event.record()
    torch.accelerator.synchronize()
    assert isinstance(event, torch.Event)
    assert event.query()
    x = torch.FloatTensor([[3]])
    assert getattr(torch.accelerator, "memory_allocated", torch.npu.memory_allocated)() > 0
    with torch.autocast():
        assert_same(torch.amp.GradScaler(2).scale(x @ x), torch.tensor([[18]]).half())


def test_start_up_and_cpu_work_in_a_forked_child():
    run_code(
        """
        import os, sys, pytest, torch
        os.environ["TORCH_TRANSFER_TO_NPU"] = "yes"
        with pytest.raises(ValueError, match="must be 0 or 1"):
            import torch_npu_sim
        os.environ["TORCH_TRANSFER_TO_NPU"] = "0"
        import torch_npu_sim
        assert not {"torch._dynamo", "torch._inductor", "torch.distributed.fsdp"} & {*sys.modules}

        class Slopes(torch.utils.data.Dataset):
            def __getitem__(self, index):
                assert torch.npu._is_in_bad_fork() and not torch.npu.is_initialized()
                assert torch.npu.is_available() and torch.npu.device_count() == 1
                with pytest.raises(RuntimeError, match="Cannot re-initialize NPU"):
                    torch.npu.init()
                torch.manual_seed(index)
                x = torch.tensor(float(index), requires_grad=True)
                x.square().backward()
                return x.grad

        forked = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(Slopes(), 2, sampler=[1, 2], **forked)
        torch.npu.init()
        assert next(iter(loader)).tolist() == [2, 4]
        assert not torch.npu._is_in_bad_fork()
        """,
        prelude="",
    )
