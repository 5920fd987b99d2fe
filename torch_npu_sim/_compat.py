"""Every patch that we make to torch, and every branch on its version in Python.

test/runtime/test_compat.py says when a patch can go.
"""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_npu_sim import _C
from torch_npu_sim.npu.utils import is_support_inf_nan

_format_values = torch._tensor_str._tensor_str
_dlpack_device = torch.Tensor.__dlpack_device__
_new_process_group = c10d._new_process_group_helper
_run_backward = torch.autograd.graph._engine_run_backward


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
    # Unless "hccl" is named alone, torch 2.13 picks a default backend that the group does not have.
    group, store = _new_process_group(*args, **kwargs)
    if isinstance(group, dist.ProcessGroup) and "npu:hccl" in c10d._world.pg_backend_config[group]:
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group, store


def _run_backward_on_this_thread(*args: Any, **kwargs: Any) -> Any:
    # Ops finish before they return, so a device thread would only add a hand-off, and a second
    # OpenMP pool whose mere existence makes every parallel op in the process slower to start.
    if not (_C.is_initialized() and torch._C._is_multithreading_enabled()):
        return _run_backward(*args, **kwargs)
    torch._C._set_multithreading_enabled(False)
    try:
        return _run_backward(*args, **kwargs)
    except BaseException:
        # The thread's unfinished tasks hold on to the graph until its next backward pass.
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device="cpu", requires_grad=True).backward()
        raise
    finally:
        torch._C._set_multithreading_enabled(True)


class _RefusesInductor(type):
    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        cls()

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "Inductor's generated code would bypass the simulated chip's rules. "
            'Use torch.compile(..., backend="aot_eager") on the npu device.'
        )


class _NoInductor(metaclass=_RefusesInductor):
    """Stands in for each class that Inductor asks a device for."""


def patch_torch() -> None:
    torch.utils.is_support_inf_nan = is_support_inf_nan  # type: ignore[attr-defined]
    torch._tensor_str._tensor_str = _format_values_on_host  # type: ignore[assignment]
    torch.Tensor.__dlpack_device__ = _dlpack_device_with_npu  # type: ignore[method-assign,assignment]
    torch.autograd._engine_run_backward = _run_backward_on_this_thread
    if torch.__version__ < "2.14":
        c10d._new_process_group_helper = _new_process_group_with_default
    for name in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        setattr(torch.get_device_module("npu"), name, _NoInductor)
