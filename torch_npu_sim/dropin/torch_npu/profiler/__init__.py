"""The profiler. Its traces hold the host's times."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.profiler import *  # noqa: F403

explain_missing_names(globals())
