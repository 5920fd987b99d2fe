"""Importing this sends a program that was written for CUDA to the npu device."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors

from torch_npu_sim import npu

_CUDA_NAME = re.compile(r"cuda(?=(:\d+)?$)")


def _to_npu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and _CUDA_NAME.match(value):
        return _CUDA_NAME.sub("npu", value)
    return value


def _to_hccl(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"(^|cuda:)nccl(,|$)", value, re.IGNORECASE):
        return value.lower().replace("nccl", "hccl").replace("cuda:", "npu:")
    return _to_npu(value)


def _redirected(function: Any, convert: Callable[[Any], Any] = _to_npu) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})

    # TorchScript knows torch's functions by identity.
    if builtin := torch.jit._builtins._find_builtin(function):  # type: ignore[no-untyped-call]
        torch.jit._builtins._register_builtin(call, builtin)  # type: ignore[no-untyped-call]
    return call


def _redirect(owner: object, *names: str, convert: Callable[[Any], Any] = _to_npu) -> None:
    for name in names:
        setattr(owner, name, _redirected(getattr(owner, name), convert))


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_GeneratorType):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_to_npu(device))


def _redirect_device_arguments() -> None:
    factories = {f.__name__ for f in _device_constructors() if f is vars(torch).get(f.__name__, 0)}
    likes = (name for name in dir(torch) if name.endswith("_like") and name[0] != "_")
    _redirect(torch, *factories, *likes, "normal", "load", "set_default_device")
    _redirect(torch, "is_autocast_enabled", "get_autocast_dtype", "get_device_module")
    _redirect(torch.Tensor, "to", *(name for name in dir(torch.Tensor) if name.startswith("new_")))
    _redirect(torch.nn.Module, "to", "to_empty")
    _redirect(torch.autocast, "__init__")
    _redirect(torch.amp.GradScaler, "__init__")
    _redirect(torch.amp, "custom_fwd", "custom_bwd")
    torch.Generator = _Generator  # type: ignore[misc,assignment]


def _replace_cuda_names() -> None:
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = _redirected(owner.npu)  # type: ignore[union-attr,method-assign]
    torch.Tensor.is_cuda = torch.Tensor.is_npu  # type: ignore[attr-defined]
    for name, value in vars(npu).items():
        if not name.startswith("_") and callable(value) and hasattr(torch.cuda, name):
            setattr(torch.cuda, name, value if isinstance(value, type) else _redirected(value))
    _redirect(npu.device, "__init__")
    _redirect(npu.Stream, "__new__")
    for name in ("autocast", "GradScaler", "custom_fwd", "custom_bwd"):
        setattr(torch.cuda.amp, name, getattr(npu.amp, name))


def _replace_nccl() -> None:
    _redirect(dist, "init_process_group", "new_group", convert=_to_hccl)
    _redirect(dist.device_mesh, "init_device_mesh")
    _redirect(torch.nn.parallel.DistributedDataParallel, "__init__")


_redirect_device_arguments()
_replace_cuda_names()
_replace_nccl()
