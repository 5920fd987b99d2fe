"""Teaches Dynamo the functions of torch.npu, so that they do not break a graph."""

import torch
from torch._dynamo import device_interface, utils
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.user_defined import UserDefinedClassVariable

from torch_npu_sim.npu import devices, streams
from torch_npu_sim.npu.utils import is_support_inf_nan

# Each answer is a constant of the graph. Dynamo asks again before it reuses the graph.
_QUERIES = (
    devices.current_device,
    devices.device_count,
    devices.get_device_name,
    devices.get_soc_version,
    devices.is_available,
    devices.is_bf16_supported,
    devices.is_initialized,
    is_support_inf_nan,
)


class _Interface(device_interface.DeviceInterface):
    device = devices.device  # type: ignore[assignment]
    Event = streams.Event  # type: ignore[assignment]
    Stream = streams.Stream  # type: ignore[assignment]
    current_device = staticmethod(devices.current_device)
    set_device = staticmethod(devices.set_device)
    device_count = staticmethod(devices.device_count)
    is_available = staticmethod(devices.is_available)
    is_bf16_supported = staticmethod(devices.is_bf16_supported)
    get_device_properties = staticmethod(devices.get_device_properties)  # type: ignore[assignment]
    synchronize = staticmethod(devices.synchronize)
    stream = staticmethod(streams.stream)
    current_stream = staticmethod(streams.current_stream)
    set_stream = staticmethod(streams.set_stream)


def describe_device() -> None:
    device_interface.register_interface_for_device("npu", _Interface)
    constants = [*_QUERIES, devices.get_device_properties]
    torch.compiler.allow_in_graph(constants)
    torch_variables.constant_fold_functions.update(dict.fromkeys(constants))  # type: ignore[attr-defined]
    torch_variables.constant_fold_functions_need_guards.update(dict.fromkeys(_QUERIES))  # type: ignore[attr-defined]
    utils.common_constant_types.add(devices._NPUDeviceProperties)
    UserDefinedClassVariable._in_graph_classes().update({streams.Event, streams.Stream})
    # A torch that can trace its own stream functions traces ours in the same way.
    handlers = torch_variables.TorchInGraphFunctionVariable._get_handlers()
    for ours, its in {
        streams.current_stream: torch.accelerator.current_stream,
        devices.synchronize: torch.accelerator.synchronize,
    }.items():
        if its in handlers:
            handlers[ours] = handlers[its]
            torch.compiler.allow_in_graph([ours, streams.stream])
