"""Stands in for torch_npu while the simulator is active. See docs/drop_in.md."""

import torch

from torch_npu_sim._not_simulated import missing_attribute

from . import contrib, npu, utils  # noqa: F401

__version__ = torch.__version__.partition("+")[0]


def __getattr__(name: str) -> object:
    if name.startswith(("npu_", "get_npu_")) and hasattr(torch.ops.npu, name):
        return globals().setdefault(name, getattr(torch.ops.npu, name))
    raise missing_attribute(__name__, name)
