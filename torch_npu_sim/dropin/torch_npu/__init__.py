"""Stands in for torch_npu while the simulator is active. See docs/drop_in.md."""

import torch

from torch_npu_sim._not_simulated import missing_attribute
from torch_npu_sim.npu.formats import Format, get_npu_format  # noqa: F401

from . import contrib, npu, utils  # noqa: F401

__version__ = torch.__version__.partition("+")[0]


def __getattr__(name: str) -> object:
    if isinstance(op := getattr(torch.ops.npu, name, None), torch._ops.OpOverloadPacket):
        return globals().setdefault(name, op)
    raise missing_attribute(__name__, name)
