"""Autocast."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.amp import autocast, custom_bwd, custom_fwd  # noqa: F401

explain_missing_names(globals())
