"""torch_npu's ops under torch.func, in forward mode, under torch.compile and in opcheck."""

import pytest
import torch
import torch_npu
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from support import assert_near, assert_same, npu
from support.calls import attention, layers, moe, quant, randn
from support.opinfo import tensors_in
from torch_npu_sim import use_chip

FAMILIES = (attention, layers, moe, quant)
DIFFERENTIABLE = {name: make for each in FAMILIES for name, make in each.DIFFERENTIABLE.items()}
OTHERS = {name: make for each in FAMILIES for name, make in each.OTHERS.items()}
CALLS = DIFFERENTIABLE | OTHERS


def op_of(name):
    packet, _, overload = name.partition(":")[0].partition(".")
    space = torch.ops.npu if hasattr(torch.ops.npu, packet) else torch.ops.atb
    return getattr(getattr(space, packet), overload or "default")


def floats_in(arguments):
    return [x for x in tensors_in(arguments) if x.is_floating_point()]


def as_function_of(name, arguments, tensor):
    return lambda x: tensors_in(op_of(name)(*(x if a is tensor else a for a in arguments)))[0]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_mode_gives_the_slope_of_the_forward(name):
    arguments = DIFFERENTIABLE[name](3)
    for x in floats_in(arguments):
        function, direction, step = as_function_of(name, arguments, x), torch.randn_like(x), 1e-2
        slope = (function(x + step * direction) - function(x - step * direction)) / (2 * step)
        weights = torch.randn_like(slope)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent
        assert_near(tangent, slope, rtol=0.01, atol=0.01)
        assert_near(torch.func.jvp(function, (x,), (direction,))[1], tangent)

        (transformed,) = torch.func.vjp(function, x)[1](weights)
        assert_near(
            (transformed * direction).sum(), (tangent * weights).sum(), rtol=1e-4, atol=1e-4
        )
        leaf = x.clone().requires_grad_()
        for result in (function(leaf), checkpoint(function, leaf, use_reentrant=False)):
            assert_near(torch.autograd.grad(result, leaf, weights)[0], transformed)


def test_swiglu_in_forward_mode():
    x = npu([[1, 2]], torch.float32)
    sigmoid = 1 / (1 + torch.e**-1)
    tangent = torch.func.jvp(torch_npu.npu_swiglu, (x,), (torch.ones_like(x),))[1]
    assert tangent.item() == pytest.approx(2 * sigmoid * (2 - sigmoid) + sigmoid)


@pytest.mark.parametrize("name", sorted(set(OTHERS) - {"npu_grouped_matmul.List"}))
def test_an_op_without_a_gradient_raises(name):
    arguments = OTHERS[name](3)
    function, x = as_function_of(name, arguments, arguments[0]), arguments[0]
    with pytest.raises(RuntimeError, match="forward AD"):
        torch.func.jvp(function, (x,), (x,))
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.func.grad(lambda x: function(x).sum())(x)


def test_vmap():
    x = randn(3, 2, 8)
    assert_same(torch.vmap(torch_npu.npu_swiglu)(x), torch_npu.npu_swiglu(x))
    each = torch.vmap(torch.func.grad(lambda row: torch_npu.npu_swiglu(row).sum()))(x)
    assert_near(each, torch_npu.npu_swiglu_backward(torch.ones(3, 2, 4).npu(), x))


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    arguments = CALLS[name](3)
    assert set(torch.library.opcheck(op_of(name), arguments).values()) == {"SUCCESS"}
    if name in DIFFERENTIABLE:
        for x in floats_in(arguments):
            x.requires_grad_()
        # With gradients, PyTorch's remaining check takes only its own devices.
        checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
        outcomes = torch.library.opcheck(op_of(name), arguments, test_utils=checks)
        assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_a_dynamic_size_compiles_once(name):
    torch._dynamo.reset()
    counter, op = CompileCounterWithBackend("aot_eager"), op_of(name)
    compiled = torch.compile(lambda *a: op(*a)[0], backend=counter, fullgraph=True)
    for n in (3, 5, 7):
        arguments = CALLS[name](n)
        for x in tensors_in(arguments):
            if len(x) == n:
                torch._dynamo.mark_dynamic(x, 0)
        inputs = [x.requires_grad_() for x in floats_in(arguments) if name in DIFFERENTIABLE]
        results = compiled(*arguments), op(*arguments)[0]
        assert_same(*results)
        if inputs:
            assert_same(*(torch.autograd.grad(y.square().sum(), inputs) for y in results))
    assert counter.frame_count == 1


ON_A2 = {name: make for each in FAMILIES for name, make in each.SHAPES_ONLY.items()}
ON_950 = {name: make for each in FAMILIES for name, make in each.SHAPES_ONLY_950.items()}


@pytest.mark.parametrize(
    ("chip", "name"), [*(("A2", name) for name in ON_A2), *(("950", name) for name in ON_950)]
)
def test_symbolic_shapes_are_the_kernels(chip, name):
    def layouts(args, kwargs):
        return [(x.shape, x.stride(), x.dtype) for x in tensors_in(op_of(name)(*args, **kwargs))]

    with use_chip(chip):
        call = (ON_A2 if chip == "A2" else ON_950)[name]()
        call = call if isinstance(call[-1], dict) else (call, {})
        fake = FakeTensorMode(shape_env=ShapeEnv()).from_tensor
        assert layouts(*tree_map_only(torch.Tensor, fake, call)) == layouts(*call)
