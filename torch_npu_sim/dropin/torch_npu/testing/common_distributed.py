"""Tests on several cards."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.testing.conditions import skipIfUnsupportMultiNPU  # noqa: F401
from torch_npu_sim.testing.ranks import init_pg, with_comms  # noqa: F401

explain_missing_names(globals())
