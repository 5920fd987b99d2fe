"""Autocast and loss scaling."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.amp import *  # noqa: F403

from . import autocast_mode, common, grad_scaler  # noqa: F401

explain_missing_names(globals())
