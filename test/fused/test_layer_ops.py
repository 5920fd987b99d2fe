"""Activations, norms, softmaxes, losses, products and rotary embeddings."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from support import assert_near, assert_same, npu, to_device
from support.fused import check_against, each_dtype
from torch_npu_sim import use_chip

atb = torch.ops.atb

pytestmark = pytest.mark.usefixtures("on_a2")


def randn(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def ones(*shape):
    return torch.ones(shape).npu()


def on_npu(*tensors):
    return [x.npu() for x in tensors]


def gradients(formula, inputs, *grads):
    exact = [x.double().requires_grad_() for x in inputs]
    found = torch.autograd.grad(formula(*exact), exact, [grad.double() for grad in grads])
    return [grad.float() for grad in found]


@each_dtype
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(dtype, form):
    gelu, x = partial(F.gelu, approximate=form), randn(dtype, (3, 8))
    check_against(gelu, partial(torch_npu.npu_gelu, approximate=form), *x)
    mul = partial(torch_npu.npu_gelu_mul, approximate=form)
    check_against(lambda x: gelu(x[:, :4]) * x[:, 4:], mul, *x, grad=False)


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_clipped_swiglu(dtype, interleaved):
    def formula(x):
        a, b = (x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, 1)
        y = a.clamp(max=0.5) * (0.7 * a.clamp(max=0.5)).sigmoid() * (b.clamp(-0.5, 0.5) + 2)
        return F.pad(y[:3], (0, 0, 0, 1))

    options = {"alpha": 0.7, "limit": 0.5, "bias": 2, "interleaved": interleaved}
    op = partial(torch_npu.npu_clipped_swiglu, group_index=npu([1, 2], torch.long), **options)
    check_against(formula, op, *randn(dtype, (4, 8)), grad=False)


def rms_norm(x, gamma):
    rstd = (x.square().mean(-1, keepdim=True) + 1e-6) ** -0.5
    return x * rstd * gamma, rstd


@each_dtype
def test_gemma_rms_norm(dtype):
    inputs = randn(dtype, (3, 8), (8,))
    check_against(
        lambda x, g: rms_norm(x, 1 + g), torch_npu.npu_gemma_rms_norm, *inputs, grad=False
    )


def test_forms_of_add_rms_norm():
    def cast(*inputs):
        wide, *results = torch_npu.npu_add_rms_norm_cast(*inputs)
        assert_same(wide, results[0].float())
        return results

    def in_place(x1, x2, gamma):
        return x1, torch_npu.npu_add_rms_norm_v2(x1, x2, gamma), x2

    def functional(*inputs):
        rstd, y, total = torch_npu.npu_add_rms_norm_v2_functional(*inputs)
        return y, rstd, total

    for op in (cast, in_place, functional):
        inputs = randn(torch.half, (3, 8), (3, 8), (8,))
        check_against(lambda a, b, g: (*rms_norm(a + b, g), a + b), op, *inputs, grad=False)


def layer_norm(x, gamma, beta):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt() * gamma + beta, mean, (variance + 1e-5) ** -0.5


@each_dtype
def test_layer_norms(dtype):
    def deep_norm(x, gx, gamma, beta):
        mean, rstd, y = torch_npu.npu_deep_norm(x, gx, beta, gamma, 0.5, 1e-5)
        return y, mean, rstd

    inputs = randn(dtype, (3, 8), (3, 8), (8,), (8,))
    add_layer_norm = partial(torch_npu.npu_add_layer_norm, additional_output=True)
    check_against(lambda a, b, *p: (*layer_norm(a + b, *p), a + b), add_layer_norm, *inputs)
    check_against(lambda a, b, *p: layer_norm(a / 2 + b, *p), deep_norm, *inputs)
    check_against(
        lambda *a: layer_norm(*a)[0],
        lambda x, *p: torch_npu.npu_layer_norm_eval(x, [8], *p),
        *inputs[1:],
        grad=False,
    )


def test_gradients_of_layer_norms():
    *inputs, dy, dsum = randn(torch.float, (3, 8), (3, 8), (8,), (8,), (3, 8), (3, 8))
    expected = gradients(lambda a, b, *p: (layer_norm(a + b, *p)[0], a + b), inputs, dy, dsum)
    a, b, gamma, beta = leaves = [x.npu().requires_grad_() for x in inputs]
    y, mean, rstd, total = torch_npu.npu_add_layer_norm(*leaves, additional_output=True)
    assert_near(torch.autograd.grad((y, total), leaves, on_npu(dy, dsum)), expected)
    backward = torch_npu.npu_add_layer_norm_backward
    assert_near(backward(dy.npu(), a, b, rstd, mean, gamma, dsum.npu()), expected)

    mean, rstd, _ = torch_npu.npu_deep_norm(a, b, beta, gamma, 0.5, 1e-5)
    da, db, dbeta, dgamma = torch_npu.npu_deep_norm_backward(dy.npu(), a, b, gamma, mean, rstd, 0.5)
    expected = gradients(lambda a, b, *p: layer_norm(a / 2 + b, *p)[0], inputs, dy)
    assert_near([da, db, dgamma, dbeta], expected)


def group_norm_swish(x, weight, bias, slope):
    unit, mean, rstd = layer_norm(x.reshape(2, 2, -1), 1, 0)
    y = unit.view_as(x) * weight[:, None] + bias[:, None]
    return y * (slope * y).sigmoid(), mean[..., 0], rstd[..., 0]


@each_dtype
def test_group_norms(dtype):
    inputs = randn(dtype, (2, 4, 3), (4,), (4,))
    silu = partial(torch_npu.npu_group_norm_silu, group=2)
    check_against(partial(group_norm_swish, slope=1), silu, *inputs, grad=False)
    check_against(
        partial(group_norm_swish, slope=2),
        lambda x, *p: torch_npu.npu_group_norm_swish(x, 2, *p, swish_scale=2),
        *inputs,
    )


def test_group_norm_swish_grad():
    *inputs, grad = randn(torch.float, (2, 4, 3), (4,), (4,), (2, 4, 3))
    x, *rest = on_npu(*inputs, *group_norm_swish(*inputs, 2)[1:])
    assert_near(
        torch_npu.npu_group_norm_swish_grad(grad.npu(), x, 2, *rest, [True] * 3, 2),
        gradients(lambda *a: group_norm_swish(*a, 2)[0], inputs, grad),
    )


@pytest.mark.parametrize("shape", [(2, 3, 2, 4, 5), (6, 2, 4, 5)])
def test_softmax_with_position_bias(shape):
    check_against(
        lambda x, mask, bias: (
            (x.view(2, 3, 2, 4, 5) / 2 + mask[:, None] + bias).softmax(-1).view(shape)
        ),
        partial(torch_npu.npu_masked_softmax_with_rel_pos_bias, scale_value=0.5),
        *randn(torch.half, shape, (3, 4, 5), (2, 4, 5)),
        grad=False,
    )


def test_attention_softmax_in_place():
    logits, values, grad = randn(torch.float, (2, 3, 4), (2, 4, 5), (2, 3, 5))
    buffer = logits.npu()
    assert torch_npu.npu_attn_softmax_(buffer) is buffer
    assert_near(buffer, logits.double().softmax(-1).float())
    torch_npu.npu_attn_softmax_backward_(buffer, grad.npu(), values.npu())
    assert_near([buffer], gradients(lambda x: x.softmax(-1) @ values.double(), [logits], grad))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_loss(reduction, smoothing):
    x, target, weight = torch.randn(4, 6), torch.tensor([5, -100, 0, 2]), torch.rand(6)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    labels = on_npu(target, weight)

    def loss(x):
        return F.cross_entropy(x, target, weight.double(), **options).reshape(-1)

    for dtype in (torch.bfloat16, torch.float):
        y, log_probs, *_ = check_against(
            lambda x: (loss(x), x.log_softmax(1)),
            lambda x: torch_npu.npu_cross_entropy_loss(x, *labels, **options),
            x.to(dtype),
        )
    grad = torch.randn(y.shape)
    assert_near(
        [torch_npu.npu_cross_entropy_loss_backward(grad.npu(), log_probs, *labels, **options)],
        gradients(loss, [x], grad),
    )


def test_cross_entropy_takes_impossible_words():
    x = npu([[0, -torch.inf, 0]], torch.float).requires_grad_()
    torch_npu.npu_cross_entropy_loss(x, npu([0], torch.long))[0].backward()
    assert x.grad.tolist() == [[-0.5, 0, 0.5]]


@each_dtype
def test_transpose_batchmatmul(dtype):
    bmm = torch_npu.npu_transpose_batchmatmul
    for equation, shapes, options in (
        ("bmk,bkn->mbn", ((4, 3, 5), (4, 5, 2)), {}),
        ("mbk,bnk->mbn", ((3, 4, 5), (4, 2, 5)), {"perm_x1": [1, 0, 2], "perm_x2": [0, 2, 1]}),
    ):
        inputs = randn(dtype, *shapes)
        check_against(partial(torch.einsum, equation), partial(bmm, **options), *inputs, grad=False)
    check_against(
        lambda x, w: torch.stack([torch.cat(list(half), 1) for half in (x @ w).chunk(2)]),
        partial(bmm, batch_split_factor=2),
        *randn(dtype, (4, 3, 5), (4, 5, 2)),
        grad=False,
    )


def test_matmul_add_fp32():
    x, weight = randn(torch.half, (3, 4), (3, 5))
    total = ones(4, 5)
    atb._npu_matmul_add_fp32(x.npu(), weight.npu(), total)
    assert_near(total, (1 + x.double().T @ weight.double()).float())


@pytest.mark.parametrize(
    ("step", "formula"),
    [
        ("", lambda y, _: y),
        ("add", torch.add),
        ("mul", torch.mul),
        ("relu", lambda y, _: y.relu()),
        ("gelu_erf", lambda y, _: F.gelu(y)),
        ("gelu_tanh", lambda y, _: F.gelu(y, approximate="tanh")),
    ],
)
def test_fused_matmul(step, formula):
    def fused(a, b, bias, x3):
        x3 = x3 if step in ("add", "mul") else None
        return torch_npu.npu_fused_matmul(a, b, bias=bias, x3=x3, fused_op_type=step)

    inputs = randn(torch.half, (2, 3, 4), (4, 5), (5,), (2, 3, 5))
    with use_chip("Ascend950"):
        check_against(lambda a, b, bias, x3: formula(a @ b + bias, x3), fused, *inputs, grad=False)


@pytest.mark.parametrize("neox", [False, True])
def test_rotary_embedding_in_place(neox):
    angles, positions = torch.randn(9, 2), torch.tensor([7, 0, 3])
    cache = torch.cat([angles.cos(), angles.sin()], 1)

    def turned(x):
        pairs = x.view(3, -1, 2, 2).mT if neox else x.view(3, -1, 2, 2)
        turn = torch.complex(*cache.double()[positions, None].chunk(2, -1))
        pairs = torch.view_as_real(torch.complex(*pairs.unbind(-1)) * turn)
        return (pairs.mT if neox else pairs).reshape(x.shape)

    def embed(query, key):
        atb._npu_rotary_embedding(positions.npu(), query, key, 4, cache.npu(), neox)
        return query, key

    inputs = randn(torch.half, (3, 8), (3, 1, 4))
    check_against(lambda q, k: (turned(q), turned(k)), embed, *inputs, grad=False)


def mix_in(x, phi, alpha, bias, gamma):
    rstd = (x.square().mean((-2, -1)) + 1e-6) ** -0.5
    raw = (x * gamma).flatten(-2) @ phi.T
    logits = raw * rstd[..., None] * alpha[[0, 0, 1, 1, 2, 2, 2, 2][: len(phi)]] + bias
    pre = logits[..., :2].sigmoid() + 1e-6
    mixed = torch.einsum("...n,...nd->...d", pre, x)
    carry = logits[..., 4:].unflatten(-1, (2, 2)) if len(alpha) == 3 else x.new_zeros(1)
    return mixed, 2 * logits[..., 2:4].sigmoid(), carry, rstd, raw, pre


def mhc_pre(*inputs):
    return torch_npu.npu_mhc_pre(*inputs[:4], gamma=inputs[4], out_flag=1)


@pytest.mark.parametrize(("tokens", "parts"), [((3,), 3), ((2, 3), 3), ((3,), 2)])
def test_hyper_connections(tokens, parts):
    x, h_out = randn(torch.bfloat16, (*tokens, 2, 5), (*tokens, 5))
    rows = 4 * (parts - 1)
    check_against(mix_in, mhc_pre, x, *randn(torch.float, (rows, 10), (parts,), (rows,), (2, 5)))

    def mix_out(x, h_res, h_out, h_post):
        return (
            torch.einsum("...ij,...id->...jd", h_res, x) + h_post[..., None] * h_out[..., None, :]
        )

    h_res, h_post = randn(torch.float, (*tokens, 2, 2), (*tokens, 2))
    check_against(mix_out, torch_npu.npu_mhc_post, x, h_res, h_out, h_post)
    check_against(
        lambda x, *rest: mix_out(x, torch.eye(2).double(), *rest),
        lambda x, *rest: torch_npu.npu_mhc_post(x, None, *rest),
        *(x, h_out, h_post),
    )


def test_gradients_of_mhc_pre():
    x, *grads = randn(torch.half, (3, 2, 5), (3, 5)) + randn(torch.float, (3, 2), (3, 2, 2))
    inputs = [x, *randn(torch.float, (8, 10), (3,), (8,), (2, 5))]
    expected = gradients(lambda *a: mix_in(*a)[:3], inputs, *grads)
    expected[0] = expected[0].half()
    leaves, grads = [x.npu().requires_grad_() for x in inputs], on_npu(*grads)
    results = mhc_pre(*leaves)
    assert_near(torch.autograd.grad(results[:3], leaves, grads), expected)
    backward = partial(
        torch_npu.npu_mhc_pre_backward, *leaves[:3], *grads, *results[3:], results[1]
    )
    assert_near(backward(leaves[4]), expected)
    assert_near(backward(leaves[4], grad_x_post=x.npu())[0], expected[0] + x, rtol=0, atol=0.01)


def test_sinkhorn():
    def formula(x):
        y = x.softmax(-1) + 0.1
        for dim in (-2, -1, -2):
            y = y / (y.sum(dim, keepdim=True) + 0.1)
        return y

    with use_chip("Ascend950"):
        op = partial(torch_npu.npu_mhc_sinkhorn, eps=0.1, num_iters=2)
        check_against(formula, op, torch.randn(2, 4, 4), grad=False)


@pytest.mark.parametrize(("repeats", "dim"), [(2, None), (0, 1), (torch.tensor([2, 0, 3]), -1)])
def test_repeat_interleave_backward(repeats, dim):
    x, form = torch.randn(2, 3), "int" if isinstance(repeats, int) else "tensor"
    grad = torch.randn(x.repeat_interleave(repeats, dim).shape)
    op = getattr(torch.ops.npu, f"repeat_interleave_backward_{form}")
    expected = gradients(lambda x: x.repeat_interleave(repeats, dim), [x], grad)
    assert_near([op(*to_device((grad, x, repeats, dim)))], expected)


@pytest.mark.parametrize(
    ("dtype", "shape", "normalized", "return_complex"),
    [(torch.float, (2, 20), False, True), (torch.cfloat, (20,), True, False)],
)
def test_stft_backward(dtype, shape, normalized, return_complex):
    x, window = torch.randn(shape, dtype=dtype), torch.randn(5, dtype=dtype)
    exact = x.to(torch.promote_types(dtype, torch.double)).requires_grad_()
    y = exact.stft(
        8, 3, 5, window.to(exact.dtype), center=False, normalized=normalized, return_complex=True
    )
    grad = torch.randn(y.shape, dtype=torch.cfloat)
    expected = torch.autograd.grad(y, exact, grad.cdouble())[0].to(dtype)
    grad = grad if return_complex else torch.view_as_real(grad)
    found = torch.ops.npu.stft_backward(
        *to_device((grad, x, 8, 3, 5, window, normalized, None, return_complex))
    )
    assert_near(found.cpu(), expected if x.dim() == 2 else expected[None, None])


@pytest.mark.parametrize("length", [5, 6])
def test_fft_backward(length):
    x = torch.randn(length, 2, 3, dtype=torch.double, requires_grad=True)
    spectrum = torch.fft.rfftn(x, dim=(2, 0), norm="ortho")
    y = torch.fft.irfftn(spectrum, (3, length), dim=(2, 0))
    grad = torch.randn(y.shape)
    spectrum_grad, x_grad = torch.autograd.grad(y, (spectrum, x), grad.double())
    found = torch.ops.npu.fft_c2r_backward(grad.npu(), [2, 0], 2)
    assert_near(found.cpu(), spectrum_grad.cfloat())
    found = torch.ops.npu.fft_r2c_backward(spectrum_grad.cfloat().npu(), [-1, 0], 1, True, length)
    assert_near(found, x_grad.float())


def labels(*values):
    return npu(values, torch.long)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_gelu(ones(2), approximate="erf"), "none or tanh"),
        (lambda: torch_npu.npu_clipped_swiglu(ones(2, 3)), "even size"),
        (lambda: torch_npu.npu_add_rms_norm_cast(ones(2), ones(2), ones(2)), "DT_FLOAT"),
        (lambda: torch_npu.npu_add_layer_norm(ones(4), ones(4), ones(4), ones(3)), "beta"),
        (lambda: torch_npu.npu_deep_norm(ones(4), ones(4), ones(3), ones(3)), "gamma"),
        (lambda: torch_npu.npu_group_norm_silu(ones(2, 4), None, None, 3), "divide the 4"),
        (lambda: torch_npu.npu_group_norm_silu(ones(4), None, None, 1), "more than 1"),
        (
            lambda: torch_npu.npu_masked_softmax_with_rel_pos_bias(
                ones(1, 2, 2, 2), None, ones(2, 2, 3)
            ),
            "does not fit",
        ),
        (lambda: torch_npu.npu_cross_entropy_loss(ones(2, 3), labels(0, 3)), "holds 3"),
        (lambda: torch_npu.npu_cross_entropy_loss(ones(2, 3), labels(0)), "shape"),
        (
            lambda: torch_npu.npu_cross_entropy_loss(ones(1, 3), labels(0), return_zloss=True),
            "not simulated",
        ),
        (lambda: torch_npu.npu_transpose_batchmatmul(ones(1, 2, 3), ones(1, 2, 3)), "B, M, K"),
        (
            lambda: torch_npu.npu_transpose_batchmatmul(*[ones(1, 1, 1)] * 2, perm_x1=[2, 1, 0]),
            "perm_x1",
        ),
        (lambda: torch_npu.npu_fused_matmul(ones(2, 2), ones(2, 2)), "has no kernel"),
        (lambda: atb._npu_matmul_add_fp32(ones(2, 3), ones(2, 4), ones(4, 3)), "shape"),
        (
            lambda: atb._npu_rotary_embedding(
                labels(5), ones(1, 4), ones(1, 4), 4, ones(5, 4), True
            ),
            "holds 5",
        ),
        (lambda: torch_npu.npu_mhc_pre(ones(1, 2, 3).half(), ones(8, 5), ones(3), ones(8)), "phi"),
        (
            lambda: torch_npu.npu_mhc_post(
                ones(1, 2, 3).half(), None, ones(1, 3).half(), ones(1, 3)
            ),
            "h_post shape",
        ),
        (lambda: torch.ops.npu.repeat_interleave_backward_int(ones(3), ones(2), 2), r"shape \[4\]"),
        (lambda: torch.ops.npu.fft_c2r_backward(ones(4), [], 0), "must not be empty"),
        (lambda: torch.ops.npu.fft_r2c_backward(ones(4), [0], 0, True, 6), "must be complex"),
        (lambda: torch.ops.npu.stft_backward(ones(3, 2, 2), ones(8), 4), r"shape \[3, 5, 2\]"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
