"""What torch_npu changes in torch.distributed."""

import functools
import warnings
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_npu_sim import _C, _compat, _distributed
from torch_npu_sim._patches.on_import import on_import
from torch_npu_sim.npu.options import are_compatible_impl_enabled

_gather = dist.gather
_sequence_number = dist.ProcessGroup._get_sequence_number_for_group  # type: ignore[attr-defined]


@functools.wraps(_gather)
def _gather_as_torch_npu(
    tensor: torch.Tensor, gather_list: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(tensor, torch.Tensor) and tensor.device.type == "npu":
        if "group_dst" in kwargs and _C.rules().strict:
            raise TypeError(
                "_gather() got an unexpected keyword argument 'group_dst'. torch_npu's gather "
                "takes only dst, a global rank."
            )
        if gather_list and not are_compatible_impl_enabled():
            warnings.warn(
                "HCCL doesn't support gather at the moment. Implemented with allgather instead.",
                stacklevel=2,
            )
    return _gather(tensor, gather_list, *args, **kwargs)


def _sequence_number_with_hccl(group: dist.ProcessGroup) -> Any:
    if c10d._world.pg_backend_config.get(group) == "npu:hccl":
        return _distributed.hccl_of(group)._get_sequence_number_for_group()
    return _sequence_number(group)


def _allow_all_gather_backward(functional: ModuleType) -> None:
    """Torch's own raises for any backend but those that it names."""
    original = functional._AllGatherBase.backward

    def backward(context: Any, grad: torch.Tensor) -> Any:
        if dist.get_backend(context.group) != "hccl":
            return original(context, grad)
        rows = len(grad) // dist.get_world_size(context.group)
        share = grad.new_empty(rows, *grad.shape[1:])
        dist.reduce_scatter(share, list(grad.contiguous().split(rows)), group=context.group)
        return None, share, None

    functional._AllGatherBase.backward = staticmethod(backward)


def _shard_fused_ops(dtensor: ModuleType) -> None:
    from torch_npu_sim._sharding import register_rules

    register_rules()


def patch() -> None:
    vars(dist).update(
        gather=_gather_as_torch_npu,
        is_hccl_available=_distributed.is_hccl_available,
        reinit_process_group=_distributed.reinit_process_group,
    )
    if _compat.HIDES_SEQUENCE_NUMBERS:
        dist.ProcessGroup._get_sequence_number_for_group = _sequence_number_with_hccl  # type: ignore[attr-defined]
    on_import("torch.distributed.nn.functional", _allow_all_gather_backward)
    on_import("torch.distributed.tensor", _shard_fused_ops)
