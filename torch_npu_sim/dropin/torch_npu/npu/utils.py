"""The numerics mode and the overflow flag."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.utils import *  # noqa: F403

explain_missing_names(globals())
