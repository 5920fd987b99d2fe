"""Stands in for torch_npu while the simulator is active. See docs/drop_in.md."""

import torch

from torch_npu_sim._not_simulated import missing_attribute
from torch_npu_sim.npu.dtypes import DType
from torch_npu_sim.npu.formats import Format, get_npu_format  # noqa: F401

from . import _C, contrib, distributed, multiprocessing, npu, optim, profiler, utils  # noqa: F401
from .version import __version__  # noqa: F401


def __getattr__(name: str) -> object:
    if name in DType.__members__:
        return DType[name]
    if isinstance(op := getattr(torch.ops.npu, name, None), torch._ops.OpOverloadPacket):
        return globals().setdefault(name, op)
    raise missing_attribute(__name__, name)
