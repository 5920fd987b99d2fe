"""Moves several tensors into one buffer, so that a single op can update them all."""

from collections.abc import Sequence

import torch

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]


def _storage_size(tensor: torch.Tensor) -> int:
    return int(torch.ops.npu.get_storage_size(tensor))


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True
) -> torch.Tensor | None:
    for tensor in list_of_tensor:
        if tensor is None:
            raise RuntimeError("Tensors to combine must not have `None`.")
        if tensor.dtype != (dtype := list_of_tensor[0].dtype):
            raise RuntimeError(
                f"Tensors to combine must have the same dtype, got {dtype} and {tensor.dtype}."
            )
        if tensor.device.type != "npu":
            raise RuntimeError(f"Tensors to combine must be on NPU, got {tensor.device.type}.")
        if not tensor.is_contiguous():
            raise RuntimeError(f"Tensors to combine must be contiguous, got {tensor.stride()}.")
    sizes = [_storage_size(tensor) for tensor in list_of_tensor]
    if not any(sizes):
        return None
    combined = list_of_tensor[0].new_zeros(sum(sizes))
    for tensor, room in zip(list_of_tensor, combined.split(sizes), strict=True):
        part = room[: tensor.numel()].view(tensor.shape)
        tensor.data = part.copy_(tensor) if require_copy_value else part
    return combined


def get_part_combined_tensor(
    combined_tensor: torch.Tensor | None, index: int, size: int
) -> torch.Tensor | None:
    if combined_tensor is None or size == 0:
        return None
    if index < 0 or index + size > combined_tensor.numel():
        raise RuntimeError(
            f"(index + size) ({index} + {size}) is outside the combined tensor, which has "
            f"{combined_tensor.numel()} elements"
        )
    return combined_tensor.detach().narrow(0, index, size)


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    if combined_tensor is None:
        return not list_of_tensor
    start = combined_tensor.data_ptr()
    inside = range(start, start + combined_tensor.nbytes)
    return all(
        x is not None and x.is_contiguous() and x.data_ptr() in inside for x in list_of_tensor
    )
