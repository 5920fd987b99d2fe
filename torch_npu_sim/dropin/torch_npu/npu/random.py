"""Each card's random generator."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.random import *  # noqa: F403

explain_missing_names(globals())
