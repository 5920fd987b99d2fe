"""Fast GELU, linear, synchronised batch norm, AdamW, masks, renorm, sign bits and losses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu

from support import assert_near, assert_same, npu
from support.fused import check_against, each_dtype, ints
from torch_npu_sim import use_chip


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


@each_dtype
@pytest.mark.parametrize("name", ["fast_gelu", "npu_fast_gelu"])
def test_fast_gelu(dtype, name):
    x = torch.cat([torch.randn(20), torch.tensor([-100, 0, 100])]).to(dtype)
    check_against(lambda x: x / (1 + (-1.702 * x).exp()), getattr(torch_npu, name), x)


@each_dtype
def test_linear(dtype, exact_products):
    x, weight, bias, grad = (torch.randn(s).to(dtype) for s in [(3, 5), (4, 5), (4,), (3, 4)])
    check_against(F.linear, torch_npu.npu_linear, x, weight, bias)
    check_against(F.linear, torch_npu.npu_linear, x, weight)
    check_against(
        lambda grad, x, weight: (grad @ weight, grad.T @ x),
        torch_npu.npu_linear_backward,
        *(grad, x, weight),
        grad=False,
    )
    with torch.autocast("npu"):
        assert_same(
            torch_npu.npu_linear(ones(1, 1, dtype=dtype) * 2**-30, ones(1, 1, dtype=dtype)),
            ones(1, 1, dtype=dtype) * 2**-30,
        )


def test_statistics_of_two_ranks_are_those_of_one_batch():
    x = torch.randn(5, 3, 4)
    running = [torch.rand(3), torch.rand(3)]
    expected = [tensor.double() for tensor in running]
    _, mean, invstd = torch.native_batch_norm(x.double(), None, None, *expected, True, 0.3, 1e-2)

    running = [tensor.npu() for tensor in running]
    each = [torch_npu.batch_norm_reduce(part.npu(), 1e-2) for part in x.split([2, 3])]
    sums = map(torch.stack, zip(*each, strict=True))
    results = torch_npu.batch_norm_gather_stats_update(
        x.npu(), *sums, *running, 0.3, 1e-2, npu([8, 12])
    )
    for got, wanted in zip([*results, *running], [mean, invstd, *expected], strict=True):
        assert_near(got, wanted.float())


def test_batch_norm_reduce_sums_in_fp32():
    assert [x.item() for x in torch_npu.batch_norm_reduce(npu([[300], [400]]), 0)] == [700, 250000]


def adam_w(grad, step=0, maximize=False, amsgrad=False, **out):
    numbers = 0.9**step, 0.99**step, 0.1, 0.2, 0.9, 0.99, 1e-3
    return torch_npu.npu_apply_adam_w(*numbers, grad, None, amsgrad, maximize, **out)


@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w(maximize):
    weights = torch.randn(3, 4).double()
    optimizer = torch.optim.AdamW([weights], 0.1, (0.9, 0.99), 1e-3, 0.2, maximize=maximize)
    state = weights.float().npu(), ones(4, 3).zero_().T, ones(3, 4).zero_()
    for step in range(3):
        weights.grad = torch.randn(3, 4).double()
        optimizer.step()
        results = adam_w(weights.grad.float().npu(), step, maximize, out=state)
    moments = optimizer.state[weights]
    expected = weights, moments["exp_avg"], moments["exp_avg_sq"]
    for result, tensor, wanted in zip(results, state, expected, strict=True):
        assert_same(result, tensor)
        assert_near(tensor, wanted.float())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_masked_fill_range(axis):
    x = torch.randn(3, 4, 5)
    starts, ends, values = [[0, 2], [1, 2]], [[2, 3], [2, 2]], [7.0, 8.0]
    expected = x.clone()
    for i, j in np.ndindex(2, 2):
        for k in range(starts[i][j], ends[i][j]):
            expected[[(k,), (slice(None), k), (j, slice(None), k)][axis]] = values[i]
    arguments = x.npu(), ints(starts), ints(ends), npu(values, torch.float32), axis
    with use_chip("Ascend910B3"):
        assert_same(torch_npu.npu_masked_fill_range(*arguments), expected)


@each_dtype
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, float("inf")])
def test_renorm_backward(dtype, p):
    def formula(grad, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.renorm(p, 1, 0.7), x, grad)

    grad, x = torch.randn(2, 2, 3, 4).to(dtype)
    x[:, 0] = 0
    check_against(
        formula, lambda *a: torch_npu.npu_renorm_backward(*a, p, -2, 0.7), grad, x, grad=False
    )


@each_dtype
def test_scaled_masked_softmax(dtype):
    x, mask = torch.randn(2, 2, 32, 32).to(dtype), torch.rand(2, 1, 32, 32) < 0.5
    mask[0, 0, 0] = True
    check_against(
        lambda x: torch.where(mask, -10000, x * 0.3).softmax(-1),
        lambda x: torch_npu.npu_scaled_masked_softmax(x, mask.npu(), 0.3),
        x,
        grad=dtype == torch.float32,  # The backward op starts from the rounded result.
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_sign_bits(dtype):
    x = torch.cat([torch.randn(27), torch.tensor([0.0, -0.0])]).to(dtype)
    expected = torch.from_numpy(np.packbits(x.numpy() >= 0, bitorder="little"))
    with use_chip("Ascend910B3"):
        assert_same(torch_npu.npu_sign_bits_pack(x.npu(), 2), expected.view(2, 2))
        signs = torch_npu.npu_sign_bits_unpack(expected.npu(), 4, dtype)
    assert_same(signs, F.pad(torch.where(x < 0, -1, 1), (0, 3), value=-1).to(dtype).view(4, 8))


@pytest.mark.parametrize("keeps_softmax", [False, True])
def test_cross_entropy_of_a_vocabulary_in_two_parts(keeps_softmax):
    # The logits of these small integers are exact in fp16.
    x, weight = (torch.randint(-2, 3, (n, 4)).double().requires_grad_() for n in (11, 6))
    target, grad = torch.arange(11) % 6, torch.rand(11)
    expected = F.cross_entropy(x @ weight.T, target, reduction="none")
    expected.backward(grad.double())

    tokens, weights = x.detach().half().npu(), weight.detach().half().npu().chunk(2)
    with use_chip("Ascend910B3"):
        parts = [
            torch_npu.npu_fused_linear_online_max_sum(
                tokens, weights[i], target.npu(), 3 * i, 3 * i + 3, keeps_softmax
            )
            for i in (0, 1)
        ]
        assert parts[0][3].tolist() == [0b00111000, 0b11111110]
        largest = torch.maximum(parts[0][0], parts[1][0])
        total = sum(part[1] * (part[0] - largest).exp() for part in parts)
        predicted = torch.where(target.npu() < 3, *(part[2] + part[0] for part in parts)) - largest
        grads = []
        for own, (*_, mask, own_target, logits) in zip(weights, parts, strict=True):
            loss, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
                largest, total, predicted, vocab_parallel_logits=logits
            )
            assert (softmax is not None) == keeps_softmax
            assert_near(loss, expected.detach().float())
            grads.append(
                torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
                    grad.npu(), tokens, own, mask, own_target, 0.0, largest, total, softmax
                )
            )
    assert_near(grads[0][0] + grads[1][0], x.grad.half(), rtol=2e-3, atol=2e-3)
    assert_near(torch.cat([grads[0][1], grads[1][1]]), weight.grad.half())


def max_and_sum(target, hidden=4):
    layer = ones(1, 4).half(), ones(3, hidden).half()
    return torch_npu.npu_fused_linear_online_max_sum(*layer, ints(target), 0, 9)


def fill(start, end, value=(1,), axis=-1):
    return torch_npu.npu_masked_fill_range(
        ones(2, 3), ints(start), ints(end), npu(value, torch.float32), axis
    )


def gather(sums, running):
    return torch_npu.batch_norm_gather_stats_update(
        ones(2, 3), sums, sums, running, running, 0.1, 1e-5, ints([2, 2])
    )


BAD_CALLS = {
    "a target is out of range": lambda: max_and_sum([3]),
    "for each token": lambda: max_and_sum([0, 1]),
    "expected input": lambda: max_and_sum([0], hidden=5),
    "must have the shape": lambda: torch_npu.npu_fast_gelu_backward(ones(2), ones(3)),
    "2 dimensions": lambda: torch_npu.npu_linear(ones(2, 2, 3), ones(4, 3)),
    "cannot be multiplied": lambda: torch_npu.npu_linear(ones(2, 3), ones(3, 4)),
    "on the CPU": lambda: torch_npu.npu_linear(torch.ones(2, 3), torch.ones(4, 3)),
    "must more than 1": lambda: torch_npu.batch_norm_reduce(ones(3), 0),
    "a count for each rank": lambda: gather(ones(3, 3), None),
    "running_mean must have": lambda: gather(ones(2, 3), ones(4)),
    "Pass out=": lambda: adam_w(ones(2)),
    "has 2 tensors": lambda: adam_w(ones(2), out=[ones(2)] * 2),
    "grad's shape": lambda: adam_w(ones(2), out=[ones(3)] * 3),
    "max_grad_norm": lambda: adam_w(ones(2), amsgrad=True, out=[ones(2)] * 3),
    "0 to 4 is out of bounds": lambda: fill([[0]], [[4]]),
    "-1 to 1 is out of bounds": lambda: fill([[-1]], [[1]]),
    "only 2 samples": lambda: fill([[0] * 3], [[1] * 3]),
    "for each row": lambda: fill([[0]], [[1]], (1, 2)),
    "out of range": lambda: fill([[0]], [[1]], axis=2),
    "p must be positive": lambda: torch_npu.npu_renorm_backward(ones(2, 2), ones(2, 2), 0, 0, 1),
    "must broadcast": lambda: torch_npu.npu_scaled_masked_softmax(ones(2, 3), ones(2).bool()),
    "must be bool": lambda: torch_npu.npu_scaled_masked_softmax(ones(2, 3), ones(2, 3)),
    "one-dimensional": lambda: torch_npu.npu_sign_bits_pack(ones(2, 8), 1),
    "but is 0": lambda: torch_npu.npu_sign_bits_pack(ones(8), 0),
    "but is 3": lambda: torch_npu.npu_sign_bits_unpack(ones(2).byte(), 3, torch.float32),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_names_its_fault(message):
    with use_chip("Ascend910B3"), pytest.raises((RuntimeError, IndexError), match=message):
        BAD_CALLS[message]()


def test_what_the_950_refuses():
    with use_chip("Ascend950"):
        with pytest.raises(RuntimeError, match="no kernel"):
            torch_npu.npu_sign_bits_pack(ones(8), 1)
        with pytest.raises(RuntimeError, match="same in dim3 and dim4"):
            torch_npu.npu_scaled_masked_softmax(ones(1, 1, 2, 2), ones(1, 1, 1, 2).bool())
