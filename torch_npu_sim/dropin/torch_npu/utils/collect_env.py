"""CANN's version, as bug reports give it."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu import versions

get_cann_version = versions.describe_cann_version

explain_missing_names(globals())
