import torch

from support.calls import randn

DIFFERENTIABLE = {
    "npu_swiglu": lambda n: (randn(n, 8),),
    "npu_geglu": lambda n: (randn(n, 8),),
    "npu_rms_norm": lambda n: (randn(n, 8), randn(8)),
    "npu_rotary_mul": lambda n: (randn(n, 2, 8), randn(n, 1, 8), randn(n, 1, 8)),
    "npu_rotary_mul:matrix": lambda n: (*randn(3, n, 2, 8).clone(), "half", randn(8, 8)),
    "npu_dtype_cast": lambda n: (randn(n, 8), torch.float32),
    "npu_fast_gelu": lambda n: (randn(n, 8),),
    "npu_linear": lambda n: (randn(n, 8), randn(4, 8), randn(4)),
    "npu_scaled_masked_softmax": lambda n: (randn(n, 2, 2, 8), randn(n, 1, 2, 8) > 0, 0.5),
}
OTHERS = {
    "npu_add_rms_norm": lambda n: (randn(n, 8), randn(n, 8), randn(8)),
    "npu_swiglu_backward": lambda n: (randn(n, 4), randn(n, 8)),
    "npu_geglu_grad": lambda n: (randn(n, 4), randn(n, 8), randn(n, 4)),
    "npu_rms_norm_backward": lambda n: (randn(n, 8), randn(n, 8), randn(8), randn(n, 1)),
    "npu_rotary_mul_backward": lambda n: (randn(n, 2, 8), randn(n, 2, 8), *[randn(1, 2, 8)] * 2),
}
