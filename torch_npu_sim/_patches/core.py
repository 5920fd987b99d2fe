"""The small patches. test/runtime/test_compat.py says when one can go."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.multiprocessing import reductions
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from torch_npu_sim import _C, _compat
from torch_npu_sim.npu.sharing import reduce_tensor
from torch_npu_sim.npu.utils import is_support_inf_nan

_format_values = torch._tensor_str._tensor_str
_dlpack_device = torch.Tensor.__dlpack_device__
_new_process_group = c10d._new_process_group_helper


def _format_values_on_host(tensor: torch.Tensor, indent: int) -> Any:
    # The formatter computes, in float64. On the device that would warn, refuse or set the flag.
    if tensor.device.type == "npu" and not tensor._is_zerotensor() and not _is_wrapper(tensor):
        tensor = _C.host_alias(tensor)
    return _format_values(tensor, indent)  # type: ignore[no-untyped-call]


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _dlpack_device_with_npu(tensor: torch.Tensor) -> Any:
    # Torch compares the device's name with "privateuse1", which no backend is called.
    if tensor.device.type == "npu":
        return torch.utils.dlpack.DLDeviceType.kDLExtDev, tensor.device.index
    return _dlpack_device(tensor)


def _new_process_group_with_default(*args: Any, **kwargs: Any) -> Any:
    # DDP asks the group for its default backend, which must be one that it has.
    group, store = _new_process_group(*args, **kwargs)
    if isinstance(group, dist.ProcessGroup) and "npu:hccl" in c10d._world.pg_backend_config[group]:
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group, store


def patch() -> None:
    # Programs for torch_npu ask for the mode by this name.
    torch.utils.is_support_inf_nan = is_support_inf_nan  # type: ignore[attr-defined]
    torch._tensor_str._tensor_str = _format_values_on_host  # type: ignore[assignment]
    torch.Tensor.__dlpack_device__ = _dlpack_device_with_npu  # type: ignore[method-assign,assignment]
    # A lazy module's parameters refuse every method that is not on this list.
    UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]
    # torch shares only CPU and CUDA tensors between processes.
    reductions.reduce_tensor = reduce_tensor
    reductions.init_reductions()  # type: ignore[no-untyped-call]
    if _compat.PICKS_ABSENT_DEFAULT_BACKEND:
        c10d._new_process_group_helper = _new_process_group_with_default
