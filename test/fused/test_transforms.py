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
from support.calls import attention, int8, layers, moe, places, quant, randn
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


SHAPES_ONLY = {
    "batch_norm_reduce": lambda: (randn(3, 4).half(), 0.1),
    "batch_norm_gather_stats_update": lambda: (*randn(3, 2, 4), None, None, 0.1, 9.0, places(2)),
    "npu_masked_fill_range": lambda: (randn(4), places(1)[None], places(1)[None], randn(1)),
    "npu_renorm_backward": lambda: (randn(3, 4), randn(3, 4), 2, 0, 1),
    "npu_sign_bits_pack": lambda: (randn(30), 2),
    "npu_sign_bits_unpack": lambda: (int8(3).byte(), 2, torch.float16),
    "npu_fused_linear_online_max_sum": lambda: (*randn(2, 9, 4).half(), places(9), 0, 9, True),
    "npu_fused_cross_entropy_loss_with_max_sum": lambda: (*randn(3, 4).abs(),),
    "npu_moe_gating_top_k_softmax": lambda: (randn(3, 8), None, 2),
    "npu_interleave_rope": lambda: (*randn(3, 2, 1, 3, 64).half(),),
    "npu_apply_rotary_pos_emb": lambda: (*randn(4, 2, 3, 1, 128),),
    "npu_mrope": lambda: (places(3), randn(3, 64), randn(3, 32), randn(3, 32), 32),
    "npu_quantize": lambda: (randn(3, 8), randn(8), None, torch.quint4x2, -1, False),
    "npu_dynamic_quant": lambda: (randn(3, 8).half(),),
    "npu_dequant_bias": lambda: (int8(3, 8).int(), randn(8), None, None),
    "npu_trans_quant_param": lambda: (randn(1), randn(4)),
    "npu_quant_matmul": lambda: (int8(2, 3, 8), int8(8, 4), randn(4)),
    "npu_prompt_flash_attention": lambda: (*randn(3, 2, 3, 16).half(),),
    "npu_incre_flash_attention": lambda: (*randn(3, 2, 1, 16).half(),),
}


ON_A2 = SHAPES_ONLY | {k: v for f in FAMILIES for k, v in vars(f).get("SHAPES_ONLY", {}).items()}
ON_950 = {k: v for f in FAMILIES for k, v in vars(f).get("SHAPES_ONLY_950", {}).items()}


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
