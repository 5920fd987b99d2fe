from functools import partial

import torch

from support.calls import places, randn

DIFFERENTIABLE = {
    "npu_moe_token_permute": lambda n: (randn(n, 8), places(n)),
    "npu_moe_token_unpermute": lambda n: (randn(n, 8), places(n), randn(n, 1)),
}
OTHERS = {
    "npu_grouped_matmul.List": lambda n: ([randn(n, 8)], [randn(8, 4)]),
}


def routing(**options):
    return (randn(3, 70).half(), places(6).view(3, 2)), {"expert_num": 6, **options}


def routes():
    return torch.eye(3, dtype=torch.bool).npu()


SHAPES_ONLY = {
    "npu_moe_gating_top_k_softmax": lambda: (randn(3, 8), None, 2),
    "npu_moe_gating_top_k": lambda: (randn(3, 8).half(), 2),
    "npu_moe_gating_top_k_backward": lambda: (
        (randn(3, 8), randn(3, 2), places(6).view(3, 2)),
        {"norm_type": 1},
    ),
    "npu_moe_gating_top_k_softmax_v2": lambda: ((randn(3, 8),), {"k": 2, "output_softmax": True}),
    "npu_fused_add_topk_div": lambda: (randn(3, 8), randn(8)),
    "npu_moe_token_permute_grad": lambda: (*randn(2, 3, 4), places(3), places(3)),
    "npu_moe_token_permute_grad_v2": lambda: (randn(6, 4), places(6), 3, torch.half, 2),
    "npu_moe_token_unpermute_grad": lambda: (randn(6, 4), randn(3, 4), places(6), randn(3, 2)),
    "npu_moe_token_unpermute_grad_v2": lambda: (randn(3, 4), places(3), 3, torch.half),
    "npu_moe_token_permute_with_routing_map": lambda: (
        (randn(3, 4), routes()),
        {"probs": randn(3, 3)},
    ),
    "npu_moe_token_permute_with_routing_map_grad": lambda: (
        randn(3, 4),
        randn(3),
        places(3),
        routes(),
        3,
        3,
        False,
    ),
    "npu_moe_token_unpermute_with_routing_map": lambda: (randn(6, 4), places(6), [3, 4]),
    "_npu_moe_token_unpermute_with_routing_map": lambda: (randn(6, 4), places(6), [3, 4]),
    "npu_moe_token_unpermute_with_routing_map_grad": lambda: (
        randn(3, 4),
        places(3),
        places(3),
        routes(),
        randn(3, 4),
        randn(3, 3),
        False,
        [3, 4],
    ),
    "npu_moe_init_routing": lambda: (randn(3, 4), places(6).view(3, 2), places(6).view(3, 2), 2),
    "npu_moe_init_routing_v2": partial(routing, active_num=4, expert_tokens_num_type=2),
    "npu_moe_init_routing_v2:padded": partial(routing, drop_pad_mode=1, expert_capacity=2),
    "npu_moe_init_routing_quant": partial(routing, expert_tokens_num_mode=1),
    "npu_moe_compute_expert_tokens": lambda: (places(3), 4),
    "npu_moe_re_routing": lambda: (randn(6, 4), places(4).view(2, 2)),
    "npu_moe_finalize_routing": lambda: (
        randn(6, 4),
        None,
        None,
        None,
        randn(3, 2),
        places(6),
        None,
    ),
    "npu_ffn": lambda: (randn(2, 3, 4).half(), randn(4, 5).half(), randn(5, 4).half(), "gelu"),
}
SHAPES_ONLY_950 = {
    f"npu_moe_init_routing_v2:{mode}": partial(routing, quant_mode=mode)
    for mode in (3, 5, 8, 9, 12, 13)
}
