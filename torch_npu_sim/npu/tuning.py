"""Settings that only tune a card's speed. They are checked and remembered, and change nothing."""

import os

import torch

from torch_npu_sim.npu.devices import existing_card, get_device_properties
from torch_npu_sim.npu.streams import Stream

_task_queue: int | None = None
_device_limits: dict[int, dict[str, int]] = {}
_stream_limits: dict[int, dict[str, int]] = {}


def set_task_queue_enable(mode: int | str) -> None:
    global _task_queue
    if int(mode) not in (0, 1, 2):
        raise RuntimeError(f"mode must be 0, 1, or 2, but got {mode}.")
    _task_queue = int(mode)


def get_task_queue_enable() -> int:
    if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        return 0
    return int(os.environ.get("TASK_QUEUE_ENABLE") or 1) if _task_queue is None else _task_queue


def set_op_timeout_ms(timeout: int) -> None:
    """No op times out here, since the host's times say nothing of a card's."""
    if not isinstance(timeout, int):
        raise RuntimeError(f"timeout must be an int, but got {timeout!r}")


def _given_limits(cube_num: int, vector_num: int) -> dict[str, int]:
    limits = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    return {name: cores for name, cores in limits.items() if cores != -1}


def _card_by_index(device: int) -> int:
    if type(device) is not int:
        raise TypeError(f"device must be an int, but got {type(device).__name__}")
    return existing_card(device)


def _handle_of_stream(stream: Stream) -> int:
    if not isinstance(stream, Stream):
        raise AssertionError(f"stream should be torch_npu.npu.Stream, but got {stream!r}")
    return stream.npu_stream


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    if _device_limits:
        raise RuntimeError("set_device_limit has already been called, and works only once")
    _device_limits[_card_by_index(device)] = _given_limits(cube_num, vector_num)


def get_device_limit(device: int) -> dict[str, int | None]:
    card = get_device_properties(_card_by_index(device))
    cores = {"cube_core_num": card.cube_core_num, "vector_core_num": card.vector_core_num}
    return cores | _device_limits.get(device, {})


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    limits = _stream_limits.setdefault(_handle_of_stream(stream), {})
    limits.update(_given_limits(cube_num, vector_num))


def reset_stream_limit(stream: Stream) -> None:
    _stream_limits.pop(_handle_of_stream(stream), None)


def get_stream_limit(stream: Stream) -> dict[str, int | None]:
    limits = _stream_limits.get(_handle_of_stream(stream), {})
    return get_device_limit(stream.device_index) | limits


def erase_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Lets a card reuse memory before `stream` has finished with it. Ours has always finished."""
    for name, value, kind in (("tensor", tensor, torch.Tensor), ("stream", stream, Stream)):
        if not isinstance(value, kind):
            raise TypeError(f"{name} should be a {kind.__name__}, but got {type(value).__name__}")
