from support.calls import randn

DIFFERENTIABLE = {
    "npu_fusion_attention": lambda n: (randn(n, 2, 8), randn(n, 2, 4), randn(n, 2, 4), 2, "SBH"),
}
OTHERS = {
    "npu_fusion_attention_grad": lambda n: (*[randn(n, 2, 8)] * 4, 2, "SBH"),
}
