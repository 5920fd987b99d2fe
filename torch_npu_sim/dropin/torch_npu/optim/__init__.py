"""Fused optimizers."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.optim import *  # noqa: F403

explain_missing_names(globals())
