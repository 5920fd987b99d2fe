"""Random inputs, and conditions on the chip."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.testing.conditions import SkipIfNotGteCANNVersion, SupportedDevices  # noqa: F401
from torch_npu_sim.testing.inputs import *  # noqa: F403

explain_missing_names(globals())
