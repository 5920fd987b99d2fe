"""Random inputs, each as a pair of equal tensors on the host and on the card."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torch_npu_sim.npu.devices import Device, set_device

__all__ = [
    "create_common_tensor",
    "create_dtype_tensor",
    "freeze_rng_state",
    "get_npu_device",
    "set_npu_device",
    "test_2args_broadcast",
]

Pair = tuple[torch.Tensor, torch.Tensor]

_ANY_FORMAT = -1


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    set_device(get_npu_device())
    return get_npu_device()


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


def _pair(values: Any, npu_format: int = _ANY_FORMAT, device: Device = None) -> Pair:
    host = torch.from_numpy(values)
    card = host.to(get_npu_device() if device is None else device)
    if npu_format != _ANY_FORMAT:
        card = torch.ops.npu.npu_format_cast(card, npu_format)
    return host, card


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Device = None
) -> Pair:
    """`item` is a NumPy dtype, a storage format or -1, and a shape."""
    dtype, npu_format, shape = item[:3]
    return _pair(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = _ANY_FORMAT,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Device = None,
) -> Pair:
    """As in torch_npu, any dtype but bool, fp16 and fp32 gives int32."""
    values: Any
    if floats := {torch.float16: "float16", torch.float32: "float32"}.get(dtype):
        values = np.random.uniform(min_value, max_value, shape).astype(floats)
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format if floats else _ANY_FORMAT, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[Any]]:
    """The host's and the card's results of `fn`, for two ways to broadcast its second operand."""
    results = []
    for smaller in ((1, 1, 1), (4, 5)):
        pairs = [create_common_tensor(("f4", -1, size), 0, 1) for size in ((2, 3, 4, 5), smaller)]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]  # Or pytest would collect it.
