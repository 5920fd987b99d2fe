"""The "hccl" process group backend, and the functions that torch_npu adds to it."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ReduceScatterOptions, Work
from torch.distributed import distributed_c10d as c10d

from torch_npu_sim._C import ProcessGroupHCCL


def _create(group: Any, options: object) -> ProcessGroupHCCL:
    if not isinstance(options, ProcessGroupHCCL.Options):
        options = ProcessGroupHCCL.Options()
    options.is_high_priority_stream = False
    options._timeout = group.timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_id = group.group_id
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, options)


def register_hccl() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])  # type: ignore[arg-type]


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def hccl_of(group: dist.ProcessGroup | None) -> ProcessGroupHCCL:
    backend = (group or c10d._get_default_group())._get_backend(torch.device("npu"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return cast(ProcessGroupHCCL, getattr(backend, "wrapped_pg", backend))


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True
) -> dist.ProcessGroup | None:
    """Drops the group's communicators, so that its next call makes new ones."""
    if not rebuild_link:
        return None
    group = group or c10d._get_default_group()
    if "hccl" in dist.get_backend(group):
        hccl_of(group).abort_hccl_comm("reinit")
    return group


def _takes_part(name: str, group: dist.ProcessGroup | None, *tensors: torch.Tensor) -> bool:
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group(name)
        return False
    if any(tensor.device.type != "npu" for tensor in tensors):
        warnings.warn("Support for Tensors is limited to those of type npu", stacklevel=3)
        return False
    return True


def _finish(work: Work, async_op: bool) -> Work | None:
    if async_op:
        return work
    work.wait()
    return None


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Rank i gives `output_split_sizes[i]` rows of the output."""
    if not _takes_part("all_gather_into_tensor_uneven", group, output, input):
        return None
    rows = list(output_split_sizes or ())
    return _finish(hccl_of(group).all_gather_into_tensor_uneven(output, input, rows), async_op)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Rank i gets `input_split_sizes[i]` rows of the result."""
    if not _takes_part("reduce_scatter_tensor_uneven", group, output, input):
        return None
    options = ReduceScatterOptions()
    options.reduceOp = op
    rows = list(input_split_sizes or ())
    work = hccl_of(group).reduce_scatter_tensor_uneven(output, input, rows, options)
    return _finish(work, async_op)


def all_to_all_vc(
    output: torch.Tensor,
    input: torch.Tensor,
    send_count_matrix: Sequence[Sequence[int]],
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Rank i sends rank j `send_count_matrix[i][j]` elements."""
    if not _takes_part("all_to_all_vc", group, output, input):
        return None
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if any(len(line) != size for line in (send_count_matrix, *send_count_matrix)):
        raise ValueError(f"send_count_matrix must be a square [{size}][{size}] matrix")
    if not (output.is_contiguous() and input.is_contiguous()):
        raise RuntimeError("Tensors must be contiguous")
    received = [int(row[rank]) for row in send_count_matrix]
    sent = [int(count) for count in send_count_matrix[rank]]
    return dist.all_to_all_single(output.view(-1), input.view(-1), received, sent, group, async_op)
