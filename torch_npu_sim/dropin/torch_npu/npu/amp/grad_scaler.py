"""Loss scaling."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.amp import GradScaler, OptState  # noqa: F401

explain_missing_names(globals())
