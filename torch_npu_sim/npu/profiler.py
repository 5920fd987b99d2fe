"""torch_npu's profiler, over PyTorch's. It records the host's times, since we have no others."""

import dataclasses
import enum
import json
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch.profiler import ProfilerAction

# Bound now, since programs alias these names to ours.
from torch.profiler import profile as _torch_profile
from torch.profiler import schedule as _torch_schedule

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]

NOTICE = "Simulated by torch_npu_sim. All times are the host's, and say nothing of a card's."


class ProfilerActivity(enum.Enum):
    CPU = 0
    NPU = 1


class ProfilerLevel:
    Level0, Level1, Level2, Level_none = "Level0", "Level1", "Level2", "Level_none"


class AiCMetrics:
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType:
    Db, Text = "db", "text"


class HostSystem:
    CPU, MEM, DISK, NETWORK, OSRT, NUMA = "cpu", "mem", "disk", "network", "osrt", "numa"


@dataclasses.dataclass
class _ExperimentalConfig:
    """Chooses among a card's counters. None is simulated, so the trace is always the same."""

    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] = ExportType.Text
    host_sys: list[str] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """As in torch_npu, a count that is too small becomes the least valid one."""
    return _torch_schedule(
        wait=max(wait, 0),
        active=max(active, 1),
        warmup=max(warmup, 0),
        repeat=max(repeat, 0),
        skip_first=max(skip_first, 0),
        skip_first_wait=skip_first_wait,
    )


class profile:
    """Like torch_npu's, it writes files and has no `key_averages` or `events`."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        self._inner: Any = _torch_profile(
            activities=[torch.profiler.ProfilerActivity.CPU],  # The device's ops run there too.
            schedule=schedule,
            on_trace_ready=on_trace_ready and (lambda _: on_trace_ready(self)),
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
        )
        self._metadata: dict[str, object] = {"torch_npu_sim": NOTICE}

    @property
    def step_num(self) -> int:
        return int(self._inner.step_num)

    def start(self) -> None:
        warnings.warn(f"torch_npu.profiler: {NOTICE}", stacklevel=2)
        self._inner.start()

    def step(self) -> None:
        self._inner.step()

    def stop(self) -> None:
        self._inner.stop()

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop()

    def add_metadata(self, key: str, value: str) -> None:
        self.add_metadata_json(key, json.dumps(value))

    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)

    def export_chrome_trace(self, output_path: str | os.PathLike[str]) -> None:
        self._inner.export_chrome_trace(os.fspath(output_path))
        trace = json.loads(Path(output_path).read_text(errors="replace"))
        Path(output_path).write_text(json.dumps({**trace, **self._metadata}))


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Writes trace_view.json where torch_npu does, and none of its tables of device counters."""

    def write(profiler: profile) -> None:
        worker = f"{worker_name or socket.gethostname()}_{os.getpid()}_{time.time_ns()}"
        folder = Path(dir_name or ".", f"{worker}_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        profiler.export_chrome_trace(folder / "trace_view.json")

    return write
