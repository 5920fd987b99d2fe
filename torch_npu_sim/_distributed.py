"""The "hccl" process group backend."""

from datetime import timedelta

import torch.distributed as dist

from torch_npu_sim import _C


def _create(store: "dist.Store", rank: int, size: int, timeout: timedelta) -> object:
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    return _C.make_hccl_backend(gloo)


def register_hccl() -> None:
    dist.Backend.register_backend("hccl", _create, devices=["npu"])
