"""Streams and events. Work on a stream finishes before it returns, so nothing waits for it."""

from types import TracebackType
from typing import Any

import torch

# Bound now, since programs alias these names to ours: `torch.Event = torch.npu.Event`.
from torch import Event as _TorchEvent
from torch.accelerator import current_stream as _current_stream
from torch.accelerator import set_stream as _set_stream

from torch_npu_sim.npu.devices import Device, card_index


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: Any) -> "Stream":
        options = identity or {"device": torch.device("npu", card_index(device))}
        return super().__new__(cls, priority=priority, **options)  # type: ignore[call-arg]

    @property
    def npu_stream(self) -> int:
        """Stands for the driver's handle: never 0, and different for each stream."""
        return (self.device_index + 1) << 16 | self.stream_id

    # torch's own refuse a subclass of its event.
    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """On a card, its ops skip the host's task queue. Here every stream's do."""


class Event(_TorchEvent):
    # torch times only events of its exact class, so one is recorded beside this one.
    _timer: _TorchEvent

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess:
            raise NotImplementedError("Interprocess events are not simulated by torch_npu_sim")
        event = super().__new__(cls, "npu", blocking=blocking)  # type: ignore[call-arg]
        event._timer = _TorchEvent("npu", enable_timing=enable_timing)
        return event

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def npu_event(self) -> int:
        """Stands for the driver's handle. It is 0 until the event is recorded."""
        return self.event_id

    def record(self, stream: torch.Stream | None = None) -> None:
        stream = current_stream() if stream is None else stream
        super().record(stream)
        self._timer.record(stream)

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {hex(self.npu_event) if self.npu_event else 'uninitialized'}>"

    def elapsed_time(self, end_event: _TorchEvent) -> float:
        return self._timer.elapsed_time(getattr(end_event, "_timer", end_event))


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


class StreamContext:
    """Makes a stream and its card current inside a `with` block. None changes nothing."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._outer: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer += [current_stream(), current_stream(self.stream.device)]
            set_stream(self.stream)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.stream is not None:
            set_stream(self._outer.pop())
            set_stream(self._outer.pop())


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
