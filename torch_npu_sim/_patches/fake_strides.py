"""Has fake tensors predict the chip's row-major results.

A compiled graph turns `reshape` into `view` wherever the fake strides allow it.
"""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torch_npu_sim import _C

_dispatch = FakeTensorMode.dispatch


@functools.cache
def _allocates_row_major(op: Any) -> bool:
    return (
        isinstance(op, torch._ops.OpOverload)
        and not op._schema.is_mutable
        and _C.has_row_major_results(op._schema)
    )


def _dispatch_row_major(mode: FakeTensorMode, op: Any, *args: Any, **kwargs: Any) -> object:
    def restride(result: object) -> object:
        if isinstance(result, FakeTensor) and result.device.type == "npu" and result.dim() > 1:
            return _dispatch(mode, torch.ops.aten.new_empty.default, (), (result, result.shape), {})
        return result

    results = _dispatch(mode, op, *args, **kwargs)
    if not _allocates_row_major(op):
        return results
    return tuple(map(restride, results)) if isinstance(results, tuple) else restride(results)


def patch() -> None:
    FakeTensorMode.dispatch = _dispatch_row_major  # type: ignore[method-assign,assignment]
