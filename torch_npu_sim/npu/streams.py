"""Streams and events. Work on a stream finishes before it returns, so nothing waits for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# Bound now, since programs alias these names to ours: `torch.Event = torch.npu.Event`.
from torch import Event as _TorchEvent
from torch.accelerator import current_stream as _current_stream
from torch.accelerator import set_stream as _set_stream

from torch_npu_sim.npu import devices
from torch_npu_sim.npu.devices import Device, card_index


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: Any) -> "Stream":
        options = identity or {"device": torch.device("npu", card_index(device))}
        return super().__new__(cls, priority=priority, **options)  # type: ignore[call-arg]


class _EventType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _TorchEvent) and value.device.type == "npu"


class Event(_TorchEvent, metaclass=_EventType):
    """Makes a plain torch.Event, since torch's streams and events accept no subclass."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            raise NotImplementedError("Interprocess events are not simulated by torch_npu_sim")
        return _TorchEvent("npu", enable_timing=enable_timing, blocking=blocking)


def _with_id(like: torch.Stream, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=like.device_index, device_type=like.device_type)


def current_stream(device: Device = None) -> Stream:
    current = _current_stream(card_index(device))
    return _with_id(current, current.stream_id)


def default_stream(device: Device = None) -> Stream:
    return _with_id(current_stream(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        _set_stream(stream)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes `stream` and its card current inside a `with` block. None changes nothing."""
    if stream is None:
        yield
        return
    with devices.device(stream.device):
        outer = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(outer)


def is_current_stream_capturing() -> bool:
    """Always False: nothing can start a graph capture on the simulator."""
    return False
