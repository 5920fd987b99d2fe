"""The gradient check, and the two GradScalers."""

import pytest
import torch
from torch import nn

from support import FLOATS, INF, assert_same, npu
from support.models import MaskedTransformer, train_masked_transformer

unscale = torch._amp_foreach_non_finite_check_and_unscale_


def one(value):
    return npu([value], torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("factor", [1, 2**-10, 0.3, 7])
def test_unscale_matches_the_cpu(dtype, factor):
    patterns = torch.arange(-32768, 32768).to(torch.int16)
    every = patterns.view(dtype if dtype.itemsize == 2 else torch.float16).to(dtype)
    for host in (every, every[every.isfinite()]):
        expected, expected_found = [host.clone(), host[::3].clone()], torch.zeros(1)
        grads, found = [host.npu(), host.npu()[::3]], one(0)
        unscale(expected, expected_found, torch.tensor([float(factor)]))
        unscale(grads, found, one(factor))
        assert_same((grads, found), (expected, expected_found))


@pytest.mark.usefixtures("on_910a")
def test_unscale_asks_only_the_flag_in_saturation_mode():
    grad, found = npu([8, INF]), one(0)
    npu([12]).exp()
    unscale([grad], found, one(0.5))
    assert (grad.tolist(), found.item()) == ([8, INF], 1)
    unscale([grad], found.zero_(), one(0.5))
    assert (grad.tolist(), found.item()) == ([4, 65504], 0)


@pytest.mark.parametrize(
    ("grads", "inv_scale", "message"),
    [
        (lambda: [one(1)], lambda: torch.ones(1), "inv_scale must be NPU-Tensor"),
        (lambda: [one(1)], lambda: one(1).repeat(2), "must be a 1-element tensor"),
        (lambda: [one(1)], lambda: npu([1]), "must be a float tensor"),
        (lambda: [one(1), npu([1])], lambda: one(1), "must have the same dtype"),
    ],
)
def test_unscale_checks_its_arguments(grads, inv_scale, message):
    with pytest.raises(RuntimeError, match=message):
        unscale(grads(), one(0), inv_scale())


def step(scaler, optimizers, slopes, forward_overflow=False):
    """Each optimizer's weight gets a gradient of its slope, through float16."""
    weights = [optimizer.param_groups[0]["params"][0] for optimizer in optimizers]
    if forward_overflow:
        npu([12]).exp()
    loss = sum((w.half() * slope).float().sum() for w, slope in zip(weights, slopes, strict=True))
    scaler.scale(loss).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()
    return [weight.item() for weight in weights], scaler.get_scale()


def sgd(count=1, **options):
    return [torch.optim.SGD([one(0).requires_grad_()], lr=1, **options) for _ in range(count)]


@pytest.mark.usefixtures("either_mode")
class TestInEitherMode:
    @pytest.mark.parametrize(("stock", "fused"), [(False, False), (True, False), (True, True)])
    def test_overflow_skips_the_step_and_halves_the_scale(self, stock, fused):
        """hiyouga/LlamaFactory#8514."""
        scaler = torch.amp.GradScaler("npu", 1024) if stock else torch.npu.amp.GradScaler(1024)
        optimizers = sgd(fused=fused)
        assert step(scaler, optimizers, [100]) == ([0], 512)
        assert step(scaler, optimizers, [100]) == ([-100], 512)

    def test_optimizers_share_an_overflow(self, capsys):
        scaler, optimizers = torch.npu.amp.GradScaler(1024, growth_interval=1), sgd(2)
        assert step(scaler, optimizers, [100, 1]) == ([0, 0], 512)
        assert step(scaler, optimizers, [2, 1], forward_overflow=True) == ([-2, -1], 1024)
        assert capsys.readouterr().out.splitlines() == [
            *["Gradient overflow. Skipping step"] * 2,
            "Loss scaler reducing loss scale to 512.0",
            "Loss scaler increasing loss scale to 1024.0",
        ]

    def test_static_scale_always_steps(self):
        scaler = torch.npu.amp.GradScaler(1024, growth_interval=1, dynamic=False)
        assert step(scaler, sgd(), [2]) == ([-2], 1024)
        (weight,), scale = step(scaler, sgd(), [100])
        assert (weight < 0, scale) == (True, 1024)
        restored = torch.npu.amp.GradScaler()
        restored.load_state_dict(scaler.state_dict())
        assert restored.state_dict()["dynamic"] is False

    def test_masked_transformer_converges(self):
        scaler = torch.npu.amp.GradScaler(2.0**24)
        losses = train_masked_transformer(MaskedTransformer().npu(), scaler, steps=80)
        assert scaler.get_scale() < 2**24
        assert losses[-1] < losses[0] / 10


@pytest.mark.usefixtures("on_910a")
def test_stock_scaler_gets_what_the_chip_gives_it():
    scaler = torch.amp.GradScaler("npu", 1024)
    assert step(scaler, sgd(), [1], forward_overflow=True) == ([0], 512)
    assert step(scaler, sgd(2), [1, 1000]) == ([0, -65504 / 512], 256)


def test_scaler_checks_its_arguments():
    with pytest.raises(ValueError, match="growth factor"):
        torch.npu.amp.GradScaler(growth_factor=1)
    scaler = torch.npu.amp.GradScaler()
    with pytest.raises(ValueError, match="NPU"):
        scaler.scale([torch.ones(1)])
    model = nn.Linear(1, 1).half().npu()
    scaler.scale(model(npu([1]))).backward()
    with pytest.raises(TypeError, match="FP16 gradients"):
        scaler.step(torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("stock", [False, True])
def test_scaler_resumes_from_either_kind_of_state(stock):
    state = {
        "scale": 8.0,
        "growth_factor": 4.0,
        "backoff_factor": 0.25,
        "growth_interval": 3,
        "_growth_tracker": 2,
    }
    saver = torch.amp.GradScaler("cpu")
    saver.load_state_dict(state)
    scaler = torch.npu.amp.GradScaler(dynamic=stock)
    scaler.load_state_dict(saver.state_dict() if stock else {**state, "dynamic": True})
    assert scaler.state_dict() == {**state, "dynamic": True}
    assert step(scaler, sgd(), [3]) == ([-3], 32)


def test_scaler_unscales_once_and_without_float64():
    called = []

    class Record(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return function(*args, **kwargs or {})

    scaler, (optimizer,) = torch.npu.amp.GradScaler(8), sgd()
    (weight,) = optimizer.param_groups[0]["params"]
    scaler.scale(weight * 3).backward()
    with Record():
        scaler.unscale_(optimizer)
    assert weight.grad.item() == 3
    assert {"reciprocal", "double"} & set(called) == {"reciprocal"}
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)


def test_sharded_scaler_defaults_to_the_device():
    """test/integration trains with it on two ranks."""
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    for scaler in (ShardedGradScaler(init_scale=8.0), ShardedGradScaler("cuda", 8.0)):
        assert scaler.scale(one(3)).item() == 24
    assert ShardedGradScaler(enabled=False).scale(one(3)).item() == 3
