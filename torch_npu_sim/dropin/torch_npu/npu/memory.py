"""Memory statistics and limits."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.memory import *  # noqa: F403
from torch_npu_sim.npu.memory import _set_allocator_settings  # noqa: F401
from torch_npu_sim.npu.snapshots import *  # noqa: F403

explain_missing_names(globals())
