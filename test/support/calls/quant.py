import torch

from support.calls import int8, randn

E4M3, HIF8, FP4 = torch.float8_e4m3fn, 290, 296


def half(*shape):
    return randn(*shape).half()


def fp8(*shape):
    return torch.randn(shape).to(E4M3).npu()


def raw(*shape):
    return torch.full(shape, 127, dtype=torch.uint8).npu()


def ends(dtype=torch.int64):
    return torch.tensor([1, 3], dtype=dtype).npu()


def by_rows(**options):
    return {"group_list": ends(), "group_type": 0, "split_item": 2, **options}


DIFFERENTIABLE = {}
OTHERS = {}

SHAPES_ONLY = {
    "npu_quant_matmul": lambda: (int8(2, 3, 8), int8(8, 4), randn(4)),
    "npu_trans_quant_param": lambda: (randn(1), randn(4)),
    "npu_dequant_bias": lambda: (int8(3, 8).int(), randn(8), None, None),
    "npu_dynamic_quant": lambda: (randn(3, 8).half(),),
    "npu_quantize": lambda: (randn(3, 8), randn(8), None, torch.quint4x2, -1, False),
    "npu_dynamic_quant_asymmetric": lambda: (half(3, 8),),
    "npu_dynamic_block_quant": lambda: (half(3, 130),),
    "npu_group_quant": lambda: (half(3, 8), randn(2, 8), ends()),
    "npu_quant_scatter": lambda: (int8(2, 4, 8), ends(), half(2, 1, 8), randn(8)),
    "npu_anti_quant": lambda: (int8(3, 2).int(), randn(16)),
    "npu_convert_weight_to_int4pack": lambda: (int8(3, 16).int(),),
    "npu_quant_matmul:int4": lambda: (int8(3, 2).int(), int8(4, 2).int().T, randn(4)),
    "npu_quant_matmul_gelu": lambda: (int8(3, 8), int8(8, 4), randn(3), randn(4)),
    "npu_quant_matmul_reduce_sum": lambda: (
        (int8(2, 3, 8), int8(2, 8, 4)),
        {"x1_scale": randn(2, 3), "x2_scale": randn(4)},
    ),
    "npu_weight_quant_batchmatmul": lambda: (half(3, 8), int8(8, 2).int(), half(16)),
    "npu_grouped_matmul:int4": lambda: (
        ([half(3, 8)], [int8(2, 8, 2).int()]),
        by_rows(antiquant_scale=[half(2, 16)]),
    ),
    "npu_grouped_matmul:sums": lambda: (([half(3, 4).T], [half(3, 5)]), by_rows(group_type=2)),
    "npu_grouped_matmul_add": lambda: (randn(2, 4, 5), half(3, 4), half(3, 5), ends()),
    "npu_grouped_matmul_swiglu_quant": lambda: (
        *(int8(3, 32), int8(2, 2, 2, 16, 32)),
        *(ends(), randn(2, 64), randn(3)),
    ),
    "npu_grouped_matmul_finalize_routing": lambda: (
        (int8(4, 8), int8(2, 8, 5), ends()),
        {"scale": randn(2, 5), "row_index": torch.arange(4).npu()},
    ),
    "npu_rms_norm_quant": lambda: (half(3, 8), half(8), half(8), half(1), int8(1)),
    "npu_add_rms_norm_quant": lambda: (half(3, 8), half(3, 8), half(8), randn(8), None),
    "npu_add_rms_norm_dynamic_quant": lambda: (half(3, 8), half(3, 8), half(8)),
    "npu_dequant_swiglu_quant": lambda: (half(3, 8),),
    "npu_swiglu_quant": lambda: ((half(3, 8),), {"quant_mode": 1, "dst_type": torch.quint4x2}),
    "npu_gelu_quant": lambda: (half(3, 8),),
    "npu_kronecker_quant": lambda: (half(2, 3, 8), half(3, 3), half(8, 8)),
}

SHAPES_ONLY_950 = {
    "npu_dtype_cast": lambda: (half(3, 8), FP4),
    "npu_dtype_cast:back": lambda: (raw(3, 8), torch.float32, HIF8),
    "npu_quant_max": lambda: (half(3, 8), randn(1)),
    "npu_grouped_dynamic_block_quant": lambda: (half(3, 130), ends(torch.int32)),
    "npu_dynamic_mx_quant": lambda: ((half(70, 4),), {"axis": 0}),
    "npu_dynamic_mx_quant_with_dual_axis": lambda: (half(3, 70),),
    "npu_dynamic_block_mx_quant": lambda: (half(3, 70),),
    "npu_grouped_dynamic_mx_quant": lambda: (half(3, 8), ends(torch.int32)),
    "npu_dynamic_dual_level_mx_quant": lambda: (half(3, 70),),
    "npu_anti_mx_quant": lambda: (fp8(3, 8), raw(3, 1, 2)),
    "npu_add_quant_matmul": lambda: (randn(3, 4), fp8(3, 8), fp8(8, 4), raw(1, 4, 2)),
    "npu_add_quant_gmm": lambda: (randn(2, 4, 5), fp8(3, 4).T, fp8(3, 5), raw(2, 5, 2), ends()),
    "npu_dual_level_quant_matmul": lambda: (
        *(raw(3, 32), raw(4, 32), randn(3, 1), randn(1, 4)),
        *(raw(3, 1, 2), raw(4, 1, 2)),
    ),
    "npu_transpose_quant_batchmatmul": lambda: (fp8(3, 2, 8), fp8(2, 8, 4), torch.float16),
    "npu_grouped_matmul_swiglu_quant_v2": lambda: (
        (fp8(3, 8), [fp8(2, 8, 4)], [raw(2, 1, 4, 2)], raw(3, 1, 2), ends()),
        {"dequant_mode": 2, "quant_mode": 2, "quant_dtype": FP4},
    ),
    "npu_rms_norm_quant_v2": lambda: (half(3, 8), half(8), randn(8)),
    "npu_rms_norm_dynamic_mx_quant": lambda: (half(3, 8), half(8)),
    "npu_add_rms_norm_dynamic_mx_quant": lambda: (half(3, 8), half(3, 8), half(8)),
    "_npu_swiglu_backward_mx_quant_with_dual_axis": lambda: (half(3, 8), half(3, 4)),
    "npu_swiglu_mx_quant": lambda: (half(3, 8),),
    "npu_swiglu_mx_quant_with_dual_axis": lambda: ((half(3, 8),), {"group_index": ends()}),
}
