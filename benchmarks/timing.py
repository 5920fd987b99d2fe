"""Times rivals side by side, and describes the process and the host."""

import math
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

Work = Callable[[], object]


def _time(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def race(rivals: Mapping[str, Work], rounds: int = 5, seconds: float = 0.002) -> dict[str, float]:
    """Each rival's best seconds per call. Rounds alternate, so that noise falls on all alike."""
    best = {name: _time(work, 1) for name, work in rivals.items()}
    for round_number in range(rounds):
        for name, work in rivals.items():
            # More rounds cannot save a rival that is this far behind.
            if round_number < 2 or best[name] < max(0.02, 3 * min(best.values())):
                calls = math.ceil(seconds / best[name])
                if best[name] < 0.02:
                    work()  # Brings its data back into the cache, and wakes its threads.
                best[name] = min(best[name], _time(work, calls))
    return best


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs)) if logs else math.nan


def memory_kib(field: str) -> int:
    """A figure of this process from the kernel, such as VmRSS."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def describe_host() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    )
