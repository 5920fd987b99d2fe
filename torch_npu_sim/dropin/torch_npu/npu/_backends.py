"""The chip's number."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.devices import get_soc_version  # noqa: F401

explain_missing_names(globals())
