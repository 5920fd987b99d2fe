"""The one part of torch_npu.utils that is simulated is CANN's version."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.versions import get_cann_version  # noqa: F401

from . import collect_env  # noqa: F401

explain_missing_names(globals())
