"""The gates of a mixture of experts, and the permutations of its training."""

import pytest
import torch
import torch_npu

from support import assert_near, assert_same, npu
from support.fused import check_against, each_dtype, ints
from torch_npu_sim import use_chip

atb = torch.ops.atb
ROUTES = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]], dtype=torch.bool)

pytestmark = pytest.mark.usefixtures("on_a2")


def ones(*shape):
    return torch.ones(shape).npu()


def in_best_groups(scores, groups, kept, summed, filler):
    result = scores.detach().clone()
    for row in result:
        parts = row.chunk(groups)
        ranked = sorted(parts, key=lambda part: -sum(sorted(part.tolist())[-summed:]))
        for part in ranked[kept:]:
            part.fill_(filler)
    return result


@each_dtype
@pytest.mark.parametrize(("sigmoid", "renorm", "mode"), [(1, 0, 1), (0, 0, 0), (0, 1, 1)])
def test_gating_top_k(dtype, sigmoid, renorm, mode):
    x, bias = torch.randn(5, 16).to(dtype), torch.randn(16).to(dtype)
    scoring = {"norm_type": sigmoid, "renorm": renorm, "routed_scaling_factor": 2.5}

    def gate(x):
        scores = x.sigmoid() if sigmoid else x.softmax(1)
        experts = in_best_groups(scores + bias, 4, 2, mode + 1, -torch.inf).topk(3).indices
        chosen = scores.gather(1, experts)
        return 2.5 * chosen / (chosen.sum(1, True) if sigmoid or renorm else 1), experts, scores

    _, experts, scores = check_against(
        lambda x: gate(x)[0],
        lambda x: torch_npu.npu_moe_gating_top_k(
            x, 3, bias=bias.npu(), k_group=2, group_count=4, group_select_mode=mode, **scoring
        ),
        x,
    )
    exact, grad = x.double().requires_grad_(), torch.randn(5, 3)
    assert_near((experts, scores), (gate(exact)[1].int(), gate(exact)[2].float()))
    backward = torch_npu.npu_moe_gating_top_k_backward
    expected = torch.autograd.grad(gate(exact)[0], exact, grad.double())[0]
    with use_chip("Ascend910B3" if sigmoid else "Ascend950"):
        assert_near(backward(scores, grad.npu(), experts, **scoring), expected.float())
    if not sigmoid:
        with pytest.raises(RuntimeError, match="norm_type must be 1"):
            backward(scores, grad.npu(), experts, **scoring)


@pytest.mark.parametrize(("norm_type", "renorm"), [(2, 0), (3, 0), (3, 1)])
def test_newer_scores(norm_type, renorm):
    def formula(x):
        chosen = (x.exp().log1p().sqrt() if norm_type == 2 else x.sigmoid()).topk(2).values
        return chosen / (chosen.sum(1, True) if norm_type == 2 or renorm else 1)

    def gate(x):
        return torch_npu.npu_moe_gating_top_k(x, 2, norm_type=norm_type, renorm=renorm)

    with use_chip("Ascend950"):
        check_against(formula, gate, torch.randn(3, 8))


def test_gating_by_token_id():
    x, table = torch.randn(2, 4), ints([[0, 1], [3, 2], [1, 3]])
    y, experts, _ = torch_npu.npu_moe_gating_top_k(
        x.npu(), 2, input_ids=ints([2, 1]), tid2eid=table
    )
    assert experts.tolist() == [[1, 3], [3, 2]]
    assert_near(y, x.softmax(1).gather(1, experts.cpu().long()))


@pytest.mark.parametrize("renorm", [0, 1])
def test_gating_softmax_v2(renorm):
    x = torch.randn(2, 6)
    y, experts, softmax = torch_npu.npu_moe_gating_top_k_softmax_v2(
        x.npu(), k=2, finished=npu([0, 1], torch.bool), renorm=renorm, output_softmax=True
    )
    best = x.double().softmax(1).topk(2)
    assert_near(y, (best.values / (best.values.sum(1, True) if renorm else 1)).float())
    assert experts.tolist() == [best.indices[0].tolist(), [6, 6]]
    assert_near(softmax, torch.empty(0) if renorm else x.softmax(1))


def test_group_topk():
    x = torch.randn(3, 12).half()
    scores = x.npu()
    atb._npu_group_topk(scores, k=2, group_num=4, n=2)
    assert_same(scores, in_best_groups(x, 4, 2, 2, 0))


def test_fused_add_topk_div():
    x, bias = torch.randn(3, 8), torch.rand(8)
    options = {"group_num": 4, "group_topk": 2, "n": 2, "k": 3, "scale": 2}
    experts = in_best_groups(x.double().sigmoid() + bias, 4, 2, 2, 0).topk(3).indices
    chosen = x.double().sigmoid().gather(1, experts)
    weights = (2 * chosen / chosen.sum(1, True)).float()
    assert_near(
        atb.npu_fused_add_topk_div(x.npu(), bias.npu(), **options), (weights, experts.int())
    )

    out = {"y": ones(3, 3), "indices": ones(3, 3).int()}
    copies = {"mapping_num": ints([2] * 8), "mapping_table": ints([[e, e + 8] for e in range(8)])}
    atb.npu_fused_add_topk_div(
        x.npu(), bias.npu(), enable_expert_mapping=True, **options, **copies, **out
    )
    assert_near(tuple(out.values()), (weights, (experts + torch.tensor([[0], [8], [0]])).int()))


@pytest.mark.parametrize("kept", [6, 4])
def test_gradient_ops_of_the_permutations(kept):
    places = [3, 0, 5, 1, 2, 4]
    choices = torch.eye(6, dtype=torch.float64)[places, :kept].view(3, 2, kept)
    rows, probs, grad = torch.randn(kept, 5), torch.randn(3, 2), torch.randn(3, 5)
    indices = ints(places)

    summed = (choices.sum(1) @ rows.double()).float()
    assert_near(
        torch_npu.npu_moe_token_permute_grad(ones(3, 5), rows.npu(), ones(3, 2), indices), summed
    )
    assert_near(
        torch_npu.npu_moe_token_permute_grad_v2(rows.npu(), indices, 3, torch.float, 2), summed
    )

    expected = (
        torch.einsum("tkr,tk,th->rh", choices, probs.double(), grad.double()).float(),
        torch.einsum("tkr,rh,th->tk", choices, rows.double(), grad.double()).float(),
    )
    rows, probs, grad = rows.npu(), probs.npu(), grad.npu()
    assert_near(torch_npu.npu_moe_token_unpermute_grad(rows, grad, indices, probs), expected)
    assert_near(
        torch_npu.npu_moe_token_unpermute_grad_v2(
            grad, indices, kept, torch.float, probs, False, [3, 5], rows
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("padded", "tokens", "experts"),
    [
        (False, [0, 2, 3, 1, 3, 0, 1, 2], [0, 0, 0, 1, 1, 2, 2, 2]),
        (True, [0, 2, 1, 3, 0, 1], [0, 0, 1, 1, 2, 2]),
        (True, [0, 2, 3, 1, 3, 0, 0, 1, 2], [0, 0, 0, 1, 1, 1, 2, 2, 2]),
    ],
)
def test_routing_map(padded, tokens, experts):
    routes, x, probs = ROUTES.npu(), torch.randn(4, 5), torch.randn(4, 3)
    leaves = [t.npu().requires_grad_() for t in (x, probs)]
    rows, weights, indices = torch_npu.npu_moe_token_permute_with_routing_map(
        leaves[0], routes, probs=leaves[1], num_out_tokens=len(tokens), drop_and_pad=padded
    )
    assert_same((rows, weights), (x[tokens], probs[tokens, experts]))

    chosen = torch.eye(4, dtype=torch.float64)[tokens].T
    grads = torch.randn(rows.shape), torch.randn(weights.shape)
    expected = (chosen @ grads[0].double()).float(), torch.zeros(4, 3)
    expected[1][tokens, experts] = grads[1]
    grads = [grad.npu() for grad in grads]
    assert_near(torch.autograd.grad((rows, weights), leaves, grads), expected)
    assert_near(
        torch_npu.npu_moe_token_permute_with_routing_map_grad(
            *grads, indices, routes, 3, 4, padded
        ),
        expected,
    )

    def combined(rows, probs):
        return chosen @ (rows * probs[tokens, experts, None])

    def unpermute(op):
        options = {"routing_map": routes, "drop_and_pad": padded}
        return lambda rows, probs: op(rows, indices, [4, 5], probs=probs, **options)

    rows, grad = torch.randn(rows.shape), torch.randn(4, 5)
    check_against(
        combined, unpermute(torch_npu.npu_moe_token_unpermute_with_routing_map), rows, probs
    )
    _, row_ids, token_ids, _ = check_against(
        combined, unpermute(torch_npu._npu_moe_token_unpermute_with_routing_map), rows, probs
    )
    exact = [t.double().requires_grad_() for t in (rows, probs)]
    assert_near(
        torch_npu.npu_moe_token_unpermute_with_routing_map_grad(
            grad.npu(), row_ids, token_ids, routes, rows.npu(), probs.npu(), padded, [4, 5]
        ),
        [g.float() for g in torch.autograd.grad(combined(*exact), exact, grad.double())],
    )


def test_routing_map_without_probs():
    x = ones(4, 2).requires_grad_()
    rows, weights, indices = torch_npu.npu_moe_token_permute_with_routing_map(
        x, ROUTES.npu(), num_out_tokens=8
    )
    assert weights is None
    torch_npu.npu_moe_token_unpermute_with_routing_map(rows, indices, [4, 2]).sum().backward()
    assert_same(x.grad, 2 * x.detach())


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        ("gating_top_k", lambda: (ones(2, 6), 2), {"group_count": 4}, "must divide the 6"),
        ("gating_top_k", lambda: (ones(2, 6), 4), {"group_count": 2}, "k must be from 1 to 3"),
        ("gating_top_k", lambda: (ones(1, 2050), 1), {}, "at most 2048"),
        ("gating_top_k", lambda: (ones(2, 6), 2), {"norm_type": 3}, "norm_type must be 0, 1 or"),
        ("gating_top_k_backward", lambda: (ones(1, 2), ones(1, 1), ints([[2]])), {}, "holds 2"),
        (
            "token_permute_grad_v2",
            lambda: (ones(2, 2), ints([0, 9]), 2, torch.half, 1),
            {},
            "holds 9",
        ),
        ("token_unpermute_grad", lambda: (ones(2, 2), ones(3, 2), ints([0, 1])), {}, "shape"),
        (
            "token_permute_with_routing_map",
            lambda: (ones(4, 2), ROUTES.npu()),
            {},
            "choose 1 expert",
        ),
        (
            "token_permute_with_routing_map",
            lambda: (ones(4, 2), ROUTES.npu()),
            {"num_out_tokens": 15, "drop_and_pad": True},
            "capacity 5",
        ),
        (
            "token_unpermute_with_routing_map",
            lambda: (ones(2, 2), ints([0, 4]), [4, 2]),
            {"drop_and_pad": True},
            "holds 4",
        ),
    ],
)
def test_bad_calls(op, arguments, options, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(torch_npu, f"npu_moe_{op}")(*arguments(), **options)
