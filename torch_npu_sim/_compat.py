"""Every patch that we make to torch. test/runtime/test_compat.py says when each can go."""

from typing import Any, NoReturn

import torch

from torch_npu_sim import _C
from torch_npu_sim.npu.utils import is_support_inf_nan

_format_values = torch._tensor_str._tensor_str
_dlpack_device = torch.Tensor.__dlpack_device__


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


class NoInductor:
    """Stands in for each class that Inductor asks a device for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.create()

    @classmethod
    def create(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "Inductor's generated code would bypass the simulated chip's rules. "
            'Use torch.compile(..., backend="aot_eager") on the npu device.'
        )


def patch_torch() -> None:
    torch.utils.is_support_inf_nan = is_support_inf_nan  # type: ignore[attr-defined]
    torch._tensor_str._tensor_str = _format_values_on_host  # type: ignore[assignment]
    torch.Tensor.__dlpack_device__ = _dlpack_device_with_npu  # type: ignore[method-assign,assignment]
    for name in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        setattr(torch.get_device_module("npu"), name, NoInductor)
