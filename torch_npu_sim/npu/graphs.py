"""Graph capture: a stream's work is saved once, and replayed on the same memory."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_npu_sim import _C
from torch_npu_sim.npu import streams
from torch_npu_sim.npu.devices import current_device, synchronize
from torch_npu_sim.npu.tuning import get_task_queue_enable

Pool = tuple[int, int]

# The ops whose lengths `auto_dispatch_capture` leaves to NPUGraph.update.
_UPDATABLE_OPS = [
    "npu::npu_fused_infer_attention_score",
    "npu::npu_fused_infer_attention_score_v2",
    "atb::_npu_paged_attention",
    "atb::npu_multi_head_latent_attention",
]
_pool_numbers = itertools.count(1)
_capture_streams: dict[int, streams.Stream] = {}


def graph_pool_handle() -> Pool:
    """Names a pool. Here all graphs share their scratch memory, whichever pool they name."""
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return _C.is_initialized() and _C.is_captured(streams.current_stream())


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self.reset()

    def reset(self) -> None:
        self._graph = _C.Graph()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, got "
                f"{capture_error_mode}"
            )
        if get_task_queue_enable() == 2 and _C.rules().strict:
            raise RuntimeError(
                "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture, please export "
                "TASK_QUEUE_ENABLE=1/0."
            )
        self._graph.begin_capture(_UPDATABLE_OPS if self.auto_dispatch_capture else [])
        self._pool = pool or (next(_pool_numbers), 0)

    def capture_end(self) -> None:
        self._graph.end_capture()

    def replay(self) -> None:
        self._graph.replay()

    def pool(self) -> Pool:
        if not self._graph.is_captured:
            raise RuntimeError("Called NPUGraph::pool() without a preceding successful capture.")
        return self._pool

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Gives each attention call its lengths for one replay. One dict may serve them all."""
        if not self.auto_dispatch_capture:
            raise RuntimeError(
                "The current graph configuration does not support update. Capture with "
                "auto_dispatch_capture=True."
            )
        calls = self._graph.updatable_calls
        if len(cpu_update_input) not in (1, calls):
            raise RuntimeError(
                f"Currently, there are {calls} operators that need to be updated by capture, but "
                f"cpu_update_input has {len(cpu_update_input)} elements."
            )
        for index, values in zip(range(calls), itertools.cycle(cpu_update_input)):
            self._graph.update(index, dict(values), streams.current_stream())


class graph(contextlib.AbstractContextManager[None]):
    """Captures a block into `npu_graph`, on a stream of its own unless one is given."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if stream is None and current_device() not in _capture_streams:
            _capture_streams[current_device()] = streams.Stream()
        self.npu_graph = npu_graph
        self.capture_stream = _capture_streams[current_device()] if stream is None else stream
        self._options = pool, capture_error_mode
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        synchronize()
        with contextlib.ExitStack() as undo:
            undo.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(*self._options)
            undo.callback(self.npu_graph.capture_end)
            self._undo = undo.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)


class ExternalEvent:
    """A flag that a replay can wait for, while the program updates the tasks behind it."""

    def __init__(self) -> None:
        self._event = _C.ExternalEvent()

    def record(self, stream: torch.Stream | None = None) -> None:
        self._event.record(streams.current_stream() if stream is None else stream)

    def wait(self, stream: torch.Stream | None = None) -> None:
        self._event.wait(streams.current_stream() if stream is None else stream)

    def reset(self, stream: torch.Stream | None = None) -> None:
        self._event.reset(streams.current_stream() if stream is None else stream)


graph_task_group_begin = _C.begin_task_group
graph_task_group_end = _C.end_task_group
graph_task_update_begin = _C.begin_task_update
graph_task_update_end = _C.end_task_update


def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """On a card this does not own its memory, which the graph's pool keeps. Here it does."""
    return tensor.detach()
