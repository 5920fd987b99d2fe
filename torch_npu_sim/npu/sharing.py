"""Sends a device tensor to another process, which then works on the same memory.

The storage moves into PyTorch's named shared memory, so a handle survives plain pickling, as a
card's does. The arguments are in torch_npu's order, since libraries edit them by position.
"""

from typing import Any

import torch
from torch.multiprocessing import reductions

from torch_npu_sim import _C
from torch_npu_sim.npu.devices import synchronize

_reduce_other_tensor = reductions.reduce_tensor


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _handle_of(storage: Any) -> tuple[bytes, bytes, int]:
    if getattr(storage, "_is_received", False):
        raise RuntimeError(
            "An NPU tensor that was received from another process cannot be sent on. "
            "Consider cloning before sending."
        )
    host = getattr(storage, "_shared_host", None)
    if host is None or host.data_ptr() != storage.data_ptr():
        synchronize(storage.device)  # A collective may still be using the old memory.
        host = torch.UntypedStorage._new_using_filename_cpu(storage.nbytes())
        _C.move_into_host_memory(_as_bytes(storage), _as_bytes(host))
        storage._shared_host = host
    host._shared_incref()  # Keeps the memory until the receiver has it.
    handle: tuple[bytes, bytes, int] = host._share_filename_cpu_()
    return handle


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: tuple[bytes, bytes, int] | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: None,
    ref_counter_offset: int,
    event_handle: None,
    event_sync_required: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=torch.device("npu", storage_device))
    storage: Any = tensor.untyped_storage()
    if storage_handle is not None:
        host = reductions.rebuild_storage_filename(torch.UntypedStorage, *storage_handle)  # type: ignore[no-untyped-call]
        _C.borrow_host_memory(tensor, _as_bytes(host))
        storage._is_received = True
    tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
    if issubclass(tensor_cls, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    # torch's own function has the error for a tensor inside a graph.
    if tensor.device.type != "npu" or (tensor.requires_grad and not tensor.is_leaf):
        return _reduce_other_tensor(tensor)  # type: ignore[no-untyped-call]
    storage = tensor.untyped_storage()
    view = type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset()
    handle = _handle_of(storage) if storage.nbytes() else None
    memory = torch.TypedStorage, tensor.dtype, tensor.device.index, handle, storage.nbytes(), 0
    return rebuild_npu_tensor, (*view, *memory, tensor.requires_grad, None, 0, None, False)


def ipc_collect() -> None:
    """Shared memory is freed as soon as its last user lets go, so there is never any to collect."""
