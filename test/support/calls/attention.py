import torch

from support.calls import int8, places, randn


def half(*shape):
    return randn(*shape).half()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def fused():
    return (*half(3, 2, 3, 16),)


def tokens():
    return (*half(2, 3, 2, 16),)


def caches():
    return (*half(2, 2, 16, 2, 16),)


def table():
    return ints([0], [1], [0])


def indexed(dtype):
    return randn(2, 3, 4, 16).to(dtype), randn(2, 5, 1, 16).to(dtype), half(2, 3, 4)


def delta(*state, **options):
    options |= {"beta": randn(3, 2).bfloat16(), "scale": 1.0, "actual_seq_lengths": ints(3)}
    return (*randn(3, 3, 2, 8).bfloat16(), *state), options


def blocks():
    return half(1, 2, 3, 16), *half(2, 1, 1, 5, 16), int8(1, 2, 1, 1), [128, 128]


def blocks_backward():
    q, k, v, *mask = blocks()
    return q, q, k, v, q, randn(1, 2, 3, 1), *mask, None, None, "BNSD", "BNSD", 1, 1.0


def latent():
    return *half(2, 3, 2, 16), *half(2, 2, 16, 1, 16), table(), [2, 3, 4], 2, 1.0, 1


def rope_cache():
    caches = half(2, 2, 1, 4, 16)
    return half(2, 1, 1, 32), half(16), *half(2, 2, 1, 1, 16), places(2).long(), *caches


def prolog():
    shapes = (3, 16), (16, 8), (8, 48), (2, 8, 16), (16, 32), (8,), (16,), (3, 16), (3, 16)
    tensors = (randn(*shape).bfloat16() for shape in (*shapes, (3, 1, 16), (3, 1, 16)))
    return (*tensors,), {"cache_mode": "TND", "query_norm_flag": True}


DIFFERENTIABLE = {
    "npu_fusion_attention": lambda n: (randn(n, 2, 8), randn(n, 2, 4), randn(n, 2, 4), 2, "SBH"),
}
OTHERS = {
    "npu_fusion_attention_grad": lambda n: (*[randn(n, 2, 8)] * 4, 2, "SBH"),
}
SHAPES_ONLY = {
    "npu_incre_flash_attention": lambda: (*randn(3, 2, 1, 16).half(),),
    "npu_prompt_flash_attention": lambda: (*randn(3, 2, 3, 16).half(),),
    "npu_fusion_attention_v2": lambda: (*fused(), 2, "BSH"),
    "npu_fusion_attention_v3": lambda: (*fused(), 2, "BSH"),
    "npu_fusion_attention_grad_v2": lambda: (*half(4, 2, 3, 16), 2, "BSH"),
    "npu_fusion_attention_grad_v3": lambda: (*half(4, 2, 3, 16), 2, "BSH"),
    "npu_fused_infer_attention_score": lambda: (
        fused(),
        {"num_heads": 2, "softmax_lse_flag": True},
    ),
    "npu_fused_infer_attention_score.out": lambda: (fused(), {"out": [half(2, 3, 16), half(1)]}),
    "npu_fused_infer_attention_score_v2": lambda: (fused(), {"input_layout": "BSH_NBSD"}),
    "_npu_fused_infer_attention_score_get_max_workspace": fused,
    "_npu_fused_infer_attention_score_v2_get_max_workspace": fused,
    "_npu_fused_infer_attention_score_infer_output": lambda: fused()[:2],
    "_npu_fused_infer_attention_score_v2_infer_output": lambda: fused()[:2],
    "npu_attention_update": lambda: ([*randn(2, 3)], [*half(2, 3, 8)], 1),
    "npu_ring_attention_update": lambda: (half(3, 2, 16), *randn(2, 2, 2, 3, 8)) * 2,
    "npu_block_sparse_attention": lambda: (
        blocks(),
        {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"},
    ),
    "npu_block_sparse_attention_backward": blocks_backward,
    "npu_lightning_indexer": lambda: (
        indexed(torch.half),
        {"sparse_count": 4, "return_value": True},
    ),
    "npu_quant_lightning_indexer": lambda: (
        *indexed(torch.int8),
        half(2, 3, 4),
        half(2, 5, 1),
        0,
        0,
    ),
    "npu_sparse_flash_attention": lambda: (
        (*indexed(torch.half)[:2], None, places(6).view(2, 3, 1, 1), 1.0),
        {"return_softmax_lse": True},
    ),
    "npu_kv_quant_sparse_flash_attention": lambda: (
        (half(2, 3, 4, 192), *int8(2, 2, 5, 1, 260), places(6).view(2, 3, 1, 1), 1.0, 2, 2)
    ),
    "npu_chunk_gated_delta_rule": lambda: delta(initial_state=randn(1, 2, 8, 8)),
    "npu_recurrent_gated_delta_rule": lambda: delta(randn(3, 2, 8, 8), ssm_state_indices=places(3)),
    "npu_recurrent_gated_delta_rule_functional": lambda: delta(
        randn(3, 2, 8, 8), ssm_state_indices=places(3)
    ),
    "npu_scatter_pa_kv_cache": lambda: ((*tokens(), *caches(), places(3)), {"cache_mode": "Norm"}),
    "npu_scatter_pa_kv_cache_functional": lambda: (*tokens(), *half(2, 2, 2, 16, 16), places(3)),
    "npu_gather_pa_kv_cache": lambda: (*caches(), table(), ints(1, 1, 1), *tokens()),
    "npu_gather_pa_kv_cache_functional": lambda: (*caches(), table(), ints(1, 1, 1), *tokens()),
    "npu_kv_rmsnorm_rope_cache": rope_cache,
    "npu_kv_rmsnorm_rope_cache_v2": rope_cache,
    "npu_kv_rmsnorm_rope_cache_v2_functional": rope_cache,
    "npu_mla_prolog_v3": prolog,
    "npu_mla_prolog_v3_functional": prolog,
    "_npu_reshape_and_cache": lambda: (*tokens(), *caches(), places(3)),
    "_npu_flash_attention_unpad": lambda: (*half(3, 3, 2, 16), ints(3), 1.0, 2, 2, half(3, 2, 16)),
    "_npu_paged_attention": lambda: (
        half(3, 2, 16),
        *caches(),
        2,
        2,
        1.0,
        table(),
        ints(1, 2, 3),
        half(3, 2, 16),
    ),
    "_npu_paged_attention_get_workspace": lambda: (
        half(3, 2, 16),
        *caches(),
        2,
        2,
        1.0,
        table(),
        ints(1, 2, 3),
        half(3, 2, 16),
    ),
    "npu_self_attention_prefix_encoder": lambda: (
        half(3, 2, 16),
        *caches(),
        table(),
        [3],
        [5],
        2,
        1.0,
        2,
    ),
    "npu_multi_head_latent_attention": latent,
    "npu_multi_head_latent_attention.lse": lambda: (
        (*latent(), True),
        {"calc_type": "calc_type_ring"},
    ),
    "npu_ring_mla": lambda: (*half(5, 3, 2, 16), half(3, 3), ints(3), 2, 2),
}
SHAPES_ONLY_950 = {
    "npu_scatter_pa_cache.value": lambda: ((half(3, 2, 16), places(3)), {"key_cache": caches()[0]}),
}
