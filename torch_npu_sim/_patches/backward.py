"""Runs the backward pass on the calling thread once the device is in use.

Ops finish before they return, so a device thread would only add a hand-off, and a second OpenMP
pool whose mere existence makes every parallel op in the process slower to start.
"""

from typing import Any

import torch

from torch_npu_sim import _C

_run_backward = torch.autograd.graph._engine_run_backward


def _drop_unfinished_tasks() -> None:
    """A failed pass leaves tasks that hold on to its graph until this thread's next pass."""
    # The caller's transforms and modes must neither see nor refuse this one.
    with (
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
    ):
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        _run_backward(
            (leaf,), (leaf.detach(),), False, False, allow_unreachable=True, accumulate_grad=True
        )


def _run_backward_on_this_thread(*args: Any, **kwargs: Any) -> Any:
    if not (_C.is_initialized() and torch._C._is_multithreading_enabled()):
        return _run_backward(*args, **kwargs)
    torch._C._set_multithreading_enabled(False)
    try:
        return _run_backward(*args, **kwargs)
    except BaseException:
        _drop_unfinished_tasks()
        raise
    finally:
        torch._C._set_multithreading_enabled(True)


def patch() -> None:
    # Both names, since torch.compiler restores the first from the second.
    torch.autograd._engine_run_backward = _run_backward_on_this_thread
    torch.autograd.graph._engine_run_backward = _run_backward_on_this_thread
