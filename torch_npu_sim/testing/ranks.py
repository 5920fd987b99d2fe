"""Process groups for the tests of a MultiProcessTestCase."""

import functools
from typing import Any

import torch.distributed as dist

from torch_npu_sim.npu.devices import device_count, set_device
from torch_npu_sim.npu.random import manual_seed
from torch_npu_sim.testing.conditions import Test


def init_pg(
    backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://"
) -> None:
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported!")
    if backend == "hccl":
        if device_count() < world_size:
            raise RuntimeError(f"Need at least {world_size} ASCEND devices")
        set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: Test) -> Test:
    """Runs the test in a process group, which is on the CPU if there are too few cards."""

    @functools.wraps(func)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if device_count() >= self.world_size else "gloo"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return run
