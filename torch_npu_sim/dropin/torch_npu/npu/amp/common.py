"""What autocast and loss scaling share."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.amp import amp_definitely_not_available  # noqa: F401

explain_missing_names(globals())
