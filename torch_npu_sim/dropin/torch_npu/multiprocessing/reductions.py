"""Rebuilds a device tensor that another process has sent."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.sharing import rebuild_npu_tensor  # noqa: F401

explain_missing_names(globals())
