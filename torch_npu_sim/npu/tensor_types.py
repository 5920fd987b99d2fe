"""torch.npu.FloatTensor and its kin."""

from typing import Any

import torch


class _TensorType(type):
    """Calling one makes a device tensor, as calling the CPU type of that name makes a host one."""

    host_type: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: torch.device | str | int = "npu") -> Any:
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(device, cls.dtype)
        return cls.host_type(*args).to(device)

    def __instancecheck__(cls, value: object) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.device.type == "npu" and value.dtype == cls.dtype  # type: ignore[attr-defined]


def _tensor_type(name: str) -> _TensorType:
    host_type = getattr(torch, name)
    # Tensor.type() reads the full name.
    return _TensorType(f"torch.npu.{name}", (), {"host_type": host_type, "dtype": host_type.dtype})


BFloat16Tensor = _tensor_type("BFloat16Tensor")
BoolTensor = _tensor_type("BoolTensor")
ByteTensor = _tensor_type("ByteTensor")
CharTensor = _tensor_type("CharTensor")
DoubleTensor = _tensor_type("DoubleTensor")
FloatTensor = _tensor_type("FloatTensor")
HalfTensor = _tensor_type("HalfTensor")
IntTensor = _tensor_type("IntTensor")
LongTensor = _tensor_type("LongTensor")
ShortTensor = _tensor_type("ShortTensor")
