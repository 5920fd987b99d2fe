import torch

from support.calls import int8, places, randn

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
    "npu_cross_entropy_loss": lambda n: (randn(n, 8), places(n).long()),
    "npu_add_layer_norm": lambda n: (randn(n, 8), randn(n, 8), randn(8), randn(8)),
}
OTHERS = {
    "npu_add_rms_norm": lambda n: (randn(n, 8), randn(n, 8), randn(8)),
    "npu_swiglu_backward": lambda n: (randn(n, 4), randn(n, 8)),
    "npu_geglu_grad": lambda n: (randn(n, 4), randn(n, 8), randn(n, 4)),
    "npu_rms_norm_backward": lambda n: (randn(n, 8), randn(n, 8), randn(8), randn(n, 1)),
    "npu_rotary_mul_backward": lambda n: (randn(n, 2, 8), randn(n, 2, 8), *[randn(1, 2, 8)] * 2),
}


def half(*shape):
    return randn(*shape).half()


def mixing():
    return half(3, 2, 4), randn(8, 8), randn(3)


def layer_output():
    return half(3, 2, 4), randn(3, 2, 2), half(3, 4), randn(3, 2)


SHAPES_ONLY = {
    "npu_mrope": lambda: (places(3), randn(3, 64), randn(3, 32), randn(3, 32), 32),
    "npu_apply_rotary_pos_emb": lambda: (*randn(4, 2, 3, 1, 128),),
    "npu_interleave_rope": lambda: (*randn(3, 2, 1, 3, 64).half(),),
    "npu_fused_cross_entropy_loss_with_max_sum": lambda: (*randn(3, 4).abs(),),
    "npu_fused_linear_online_max_sum": lambda: (*randn(2, 9, 4).half(), places(9), 0, 9, True),
    "npu_sign_bits_unpack": lambda: (int8(3).byte(), 2, torch.float16),
    "npu_sign_bits_pack": lambda: (randn(30), 2),
    "npu_renorm_backward": lambda: (randn(3, 4), randn(3, 4), 2, 0, 1),
    "npu_masked_fill_range": lambda: (randn(4), places(1)[None], places(1)[None], randn(1)),
    "batch_norm_gather_stats_update": lambda: (*randn(3, 2, 4), None, None, 0.1, 9.0, places(2)),
    "batch_norm_reduce": lambda: (randn(3, 4).half(), 0.1),
    "npu_clipped_swiglu": lambda: (randn(3, 8),),
    "npu_gelu": lambda: (randn(3, 8),),
    "npu_gelu_backward": lambda: (half(3, 1), randn(3, 8)),
    "npu_gelu_mul": lambda: (randn(3, 8),),
    "npu_gemma_rms_norm": lambda: (half(3, 8), half(8)),
    "npu_add_rms_norm_cast": lambda: (*half(2, 3, 8), half(8)),
    "npu_add_rms_norm_v2": lambda: (half(3, 8), half(3, 8), half(8)),
    "npu_add_rms_norm_v2_functional": lambda: (*half(2, 3, 8), half(8)),
    "npu_add_layer_norm_backward": lambda: (*half(3, 3, 8), *randn(2, 3, 1), half(8), None),
    "npu_deep_norm": lambda: (*half(2, 3, 8), *half(2, 8)),
    "npu_deep_norm_backward": lambda: (*half(3, 3, 8), half(8), *randn(2, 3, 1)),
    "npu_layer_norm_eval": lambda: (half(3, 8), [8]),
    "npu_group_norm_silu": lambda: (half(3, 4, 2), None, None, 2),
    "npu_group_norm_swish": lambda: (half(3, 4, 2), 2, *randn(2, 4)),
    "npu_group_norm_swish_grad": lambda: (
        *randn(2, 3, 4),
        2,
        *randn(2, 4),
        *randn(2, 3, 2),
        [True] * 3,
    ),
    "npu_masked_softmax_with_rel_pos_bias": lambda: (half(2, 2, 3, 4), None, half(2, 3, 4)),
    "npu_attn_softmax_": lambda: (half(3, 4),),
    "npu_attn_softmax_backward_": lambda: (*half(3, 3, 3),),
    "npu_cross_entropy_loss_backward": lambda: (half(1), half(3, 4), places(3).long()),
    "npu_top_k_top_p": lambda: (half(3, 8), half(3)),
    "npu_top_k_top_p_sample": lambda: (half(3, 8), places(3), half(3)),
    "npu_sim_exponential_": lambda: (half(3, 8),),
    "_npu_dropout_gen_mask.Tensor": lambda: (half(1), [3, 50], 0.5, 1, 0),
    "npu_scatter_nd_update": lambda: (half(3, 4), places(3)[:, None], half(3, 4)),
    "scatter_update": lambda: (half(2, 4), places(2), half(2, 2), 1),
    "npu_scatter_list": lambda: ([half(3, 2)], places(1), half(1, 2, 2)),
    "npu_gather_sparse_index": lambda: (half(3, 4), places(2)),
    "npu_gather_sparse_index_backward": lambda: (half(2, 4), [3, 4], places(2)),
    "npu_transpose_batchmatmul": lambda: (half(2, 3, 4), half(2, 4, 5)),
    "npu_transpose_batchmatmul:split": lambda: ((*half(2, 4, 3, 3),), {"batch_split_factor": 2}),
    "npu_mhc_pre": lambda: ((*mixing(), randn(8)), {"out_flag": 1}),
    "npu_mhc_pre_backward": lambda: (
        *mixing(),
        half(3, 4),
        randn(3, 2),
        randn(3, 2, 2),
        randn(3),
        randn(3, 8),
        *randn(2, 3, 2),
    ),
    "npu_mhc_post": layer_output,
    "npu_mhc_post_backward": lambda: (half(3, 2, 4), *layer_output()),
    "repeat_interleave_backward_int": lambda: (half(12), half(2, 3), 2),
    "repeat_interleave_backward_tensor": lambda: (half(3, 2), half(3, 2), places(3), 0),
    "fft_r2c_backward": lambda: (torch.view_as_complex(randn(3, 4, 2)), [0], 0, True, 5),
    "fft_c2r_backward": lambda: (randn(5, 4), [1, 0], 0),
    "stft_backward": lambda: (randn(3, 5, 2), randn(8), 4),
}
SHAPES_ONLY_950 = {
    "npu_fused_matmul": lambda: (half(2, 3, 4), half(4, 5)),
    "npu_mhc_sinkhorn": lambda: (randn(3, 4, 4),),
}
