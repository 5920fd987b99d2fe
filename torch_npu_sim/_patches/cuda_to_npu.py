"""The patches of `transfer_to_npu`, which send a program written for CUDA to the device."""

import functools
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext, _device_constructors

from torch_npu_sim import _C
from torch_npu_sim._patches import cuda_in_libraries
from torch_npu_sim._patches.on_import import on_import
from torch_npu_sim.npu import profiler, snapshots

npu = torch.get_device_module("npu")

_CUDA_NAME = re.compile(r"cuda(?=(:\d+)?$)")


def _to_npu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and _CUDA_NAME.match(value):
        return _CUDA_NAME.sub("npu", value)
    return value


def _to_npu_list(value: Any) -> Any:
    return [*map(_to_npu, value)] if isinstance(value, list | tuple) else _to_npu(value)


def _to_npu_locations(value: Any) -> Any:
    if not isinstance(value, dict):
        return _to_npu(value)
    # The old keys stay, for a file that was saved on a real GPU.
    return {key: _to_npu(new) for old, new in value.items() for key in (old, _to_npu(old))}


def _to_hccl(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"(^|cuda:)nccl(,|$)", value, re.IGNORECASE):
        return value.lower().replace("nccl", "hccl").replace("cuda:", "npu:")
    return _to_npu(value)


def _redirected(function: Any, convert: Callable[[Any], Any] = _to_npu) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})

    return _stand_in(call, function)


def _stand_in(new: Any, old: Any) -> Any:
    """TorchScript and lazy parameters know torch's functions by identity."""
    if builtin := torch.jit._builtins._find_builtin(old):  # type: ignore[no-untyped-call]
        torch.jit._builtins._register_builtin(new, builtin)  # type: ignore[no-untyped-call]
    if old in UninitializedTensorMixin._allowed_methods:
        UninitializedTensorMixin._allowed_methods.append(new)
    return new


def _redirect(owner: object, *names: str, convert: Callable[[Any], Any] = _to_npu) -> None:
    for name in names:
        setattr(owner, name, _redirected(getattr(owner, name), convert))


def _redirected_class(base: Any) -> Any:
    """For a C class, whose constructor cannot be patched. It makes and accepts plain instances."""

    class Meta(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(base if cls is proxy else cls, other)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return base.__new__(base if cls is proxy else cls, *args, **kwargs)

    proxy = Meta(base.__name__, (base,), {"__new__": _redirected(new), "__module__": "torch"})
    return proxy


def _redirect_device_arguments() -> None:
    factories = {f.__name__ for f in _device_constructors() if f is vars(torch).get(f.__name__, 0)}
    factories.discard("asarray")  # torch_npu leaves it out.
    likes = (name for name in dir(torch) if name.endswith("_like") and name[0] != "_")
    _redirect(torch, *factories, *likes, "normal", "set_default_device", "get_device_module")
    _redirect(torch, "from_file", "sparse_compressed_tensor")
    _redirect(torch, "load", convert=_to_npu_locations)
    _redirect(torch.UntypedStorage, "__new__")
    _redirect(torch.fft, "fftfreq", "rfftfreq")
    news = (name for name in dir(torch.Tensor) if name.startswith("new_"))
    _redirect(torch.Tensor, "to", "pin_memory", *news)
    _redirect(torch.nn.Module, "to", "to_empty")
    _redirect(DeviceContext, "__init__")  # `with torch.device("cuda")`
    for name in ("Generator", "Event"):
        setattr(torch, name, _redirected_class(getattr(torch._C, name)))


def _redirect_autocast() -> None:
    _redirect(torch.autocast, "__init__")
    _redirect(torch.amp.GradScaler, "__init__")
    _redirect(torch.amp, "custom_fwd", "custom_bwd")
    _redirect(torch, "get_autocast_dtype", "set_autocast_dtype")
    is_enabled, set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled

    # Where no device is named, these four mean CUDA.
    def is_autocast_enabled(device_type: str = "cuda") -> bool:
        return is_enabled(_to_npu(device_type))

    def set_autocast_enabled(*args: Any, **kwargs: Any) -> None:
        if len(args) + len(kwargs) == 1:
            args = ("npu", *args)
        set_enabled(*args, **kwargs)

    torch.is_autocast_enabled = _stand_in(is_autocast_enabled, is_enabled)
    torch.set_autocast_enabled = _redirected(set_autocast_enabled)
    torch.get_autocast_gpu_dtype = npu.get_autocast_dtype
    torch.set_autocast_gpu_dtype = npu.set_autocast_dtype  # type: ignore[attr-defined]
    # Dynamo lists the queries that it may evaluate by their public names, which are now ours.
    queries = dict.fromkeys([is_enabled, torch._C.get_autocast_dtype])
    on_import("torch._dynamo.variables.torch", lambda m: m.constant_fold_functions.update(queries))


def _cuda_attribute(name: str) -> object:
    if name == "default_generators":
        return npu.default_generators
    raise AttributeError(f"module 'torch.cuda' has no attribute {name!r}")


def _replace_cuda_names() -> None:
    # As in torch_npu, their argument is not redirected, so `x.cuda("cuda:0")` fails.
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu  # type: ignore[union-attr,method-assign]
    for kind in (torch.Tensor, torch.TypedStorage):
        kind.is_cuda = kind.is_npu  # type: ignore[union-attr,method-assign]
    for name, value in vars(npu).items():
        for module in (torch.cuda, torch.cuda.random):
            if not name.startswith("_") and callable(value) and hasattr(module, name):
                setattr(module, name, value if isinstance(value, type) else _redirected(value))
    for name in snapshots.__all__:
        setattr(torch.cuda.memory, name, getattr(snapshots, name))
    _redirect(npu.device, "__init__")
    _redirect(npu.Stream, "__new__")
    for name in ("autocast", "GradScaler", "custom_fwd", "custom_bwd"):
        home = torch.cuda.amp.grad_scaler if name == "GradScaler" else torch.cuda.amp.autocast_mode
        for module in (torch.cuda.amp, home):
            setattr(module, name, getattr(npu.amp, name))
    torch.cuda.amp.common.amp_definitely_not_available = npu.amp.amp_definitely_not_available
    torch.cuda.DoubleTensor = npu.FloatTensor  # type: ignore[attr-defined]
    # Looked up at each use, since reading the generators initialises the device.
    del torch.cuda.default_generators
    torch.cuda.__getattr__ = _cuda_attribute  # type: ignore[method-assign]
    torch._utils._get_available_device_type = lambda: "npu" if npu.is_available() else None


def _redirect_constructors(module_name: str, *classes: str) -> None:
    def redirect(module: ModuleType) -> None:
        for name in classes:
            _redirect(getattr(module, name), "__init__")

    on_import(f"torch.distributed.{module_name}", redirect)


def _replace_nccl() -> None:
    dist.is_nccl_available = lambda: True
    _redirect(dist, "init_process_group", convert=_to_hccl)
    _redirect(dist.distributed_c10d, "_new_group_with_tag", convert=_to_hccl)
    _redirect(dist.ProcessGroup, "_get_backend")
    _redirect(dist.device_mesh, "init_device_mesh")
    _redirect(torch.nn.parallel.DistributedDataParallel, "__init__", convert=_to_npu_list)
    for module in (dist, dist.distributed_c10d):
        vars(module)["ProcessGroupNCCL"] = _C.ProcessGroupHCCL
    _redirect_constructors("device_mesh", "DeviceMesh")
    _redirect_constructors("fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")
    _redirect_constructors("pipelining.stage", "PipelineStage", "_PipelineStage")


class _ProfileForCuda(profiler.profile):
    def __init__(self, *, activities: Any = None, experimental_config: Any = None, **options: Any):
        if not isinstance(experimental_config, profiler._ExperimentalConfig | None):
            warnings.warn("transfer_to_npu drops an experimental_config for CUDA", stacklevel=2)
        super().__init__(**options)


def _replace_profiler() -> None:
    vars(torch.profiler).update(
        profile=_ProfileForCuda,
        schedule=profiler.schedule,
        tensorboard_trace_handler=profiler.tensorboard_trace_handler,
    )


def _disable_triton(module: ModuleType) -> None:
    # The probes for TMA, a unit of NVIDIA's, would fail on a capability of None.
    for name in filter(re.compile(r"has_triton$|has_.*_tma").match, dir(module)):
        setattr(module, name, lambda *args, **kwargs: False)


def _disable_torchscript() -> None:
    """As torch_npu does: a scripted function would see none of these patches."""
    torch.jit.script = lambda obj, *args, **kwargs: obj  # type: ignore[attr-defined]
    torch.jit.script_method = lambda fn: fn  # type: ignore[attr-defined]


def patch() -> None:
    cuda_in_libraries.patch()
    _redirect_device_arguments()
    _redirect_autocast()
    _replace_cuda_names()
    _replace_nccl()
    _replace_profiler()
    on_import("torch.utils._triton", _disable_triton)
    _disable_torchscript()
