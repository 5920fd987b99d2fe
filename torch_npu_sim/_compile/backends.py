"""The backends that torch_npu registers, and the one way in which all of them run a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import lookup_backend, register_backend
from torch.utils._pytree import tree_leaves

# A backend's options tune its compiler. So their names are checked, and they change nothing.
_NPU_OPTIONS = """
    _vllm_aclnn_static_kernel_sym_index _vllm_aclnn_static_kernel_sym_range capture_limit
    clone_input clone_output data_dump_dir data_dump_stage dump_tensor_data force_eager
    frozen_parameter inplace_pass input_inplace_pass pattern_fusion_pass post_grad_custom_post_pass
    post_grad_custom_pre_pass remove_cat_ops remove_noop_ops reuse_graph_pool_in_same_fx
    static_kernel_compile super_kernel_debug_options super_kernel_optimize
    super_kernel_optimize_options use_graph_pool
    """
_NPUGRAPH_EX_OPTIONS = f"""{_NPU_OPTIONS}
    capture_error_mode deadlock_check disable_static_kernel_compile_cache force_recapture mode
    record_statistics_debug_info unsafe_skip_npugraph_capture_validation
    """


def uses_device(graph: torch.nn.Module, inputs: Sequence[object]) -> bool:
    traced = [
        (node.meta.get("example_value"), node.meta.get("val"))
        for module in graph.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
    ]
    values = tree_leaves((inputs, traced))
    return any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in values)


def run_op_by_op(graph: Any, inputs: Any) -> Any:
    return lookup_backend("aot_eager")(graph, inputs)


def _register(name: str, known_options: list[str] | None) -> None:
    def backend(graph: Any, inputs: Any, mode: str | None = None, options: Any = ()) -> Any:
        for option in options:
            if known_options is not None and option not in known_options:
                raise ValueError(
                    f"Invalid option {option!r} for the backend {name}. "
                    f"Its options are {sorted(known_options)}"
                )
        return run_op_by_op(graph, inputs)

    register_backend(backend, name)


def register_backends() -> None:
    _register("npu", _NPU_OPTIONS.split())
    _register("npugraph_ex", _NPUGRAPH_EX_OPTIONS.split())
    _register("npugraphs", known_options=None)
