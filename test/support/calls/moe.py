from support.calls import places, randn

DIFFERENTIABLE = {
    "npu_moe_token_permute": lambda n: (randn(n, 8), places(n)),
    "npu_moe_token_unpermute": lambda n: (randn(n, 8), places(n), randn(n, 1)),
}
OTHERS = {
    "npu_grouped_matmul.List": lambda n: ([randn(n, 8)], [randn(8, 4)]),
}
