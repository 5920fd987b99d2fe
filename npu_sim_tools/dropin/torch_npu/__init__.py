"""Stands in for torch_npu while the simulator is active. See docs/drop_in.md."""

import torch

import torch_npu_sim  # noqa: F401
from torch_npu_sim import npu

__version__ = torch.__version__.partition("+")[0]

npu._expose_as("torch_npu.npu")


def __getattr__(name: str) -> object:
    if name.startswith(("npu_", "get_npu_")) and hasattr(torch.ops.npu, name):
        return globals().setdefault(name, getattr(torch.ops.npu, name))
    raise npu._not_simulated("torch_npu", name)
