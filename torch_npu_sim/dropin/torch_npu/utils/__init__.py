"""CANN's version, combined tensors, and helpers for the host."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.combined import *  # noqa: F403
from torch_npu_sim.npu.host import *  # noqa: F403
from torch_npu_sim.npu.versions import get_cann_version  # noqa: F401

from . import collect_env  # noqa: F401

explain_missing_names(globals())
