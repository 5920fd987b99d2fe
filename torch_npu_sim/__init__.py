"""A simulated Huawei Ascend NPU for PyTorch. Importing this package registers the device `npu`."""

import pkgutil

# Run from a source checkout, this finds the compiled module in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

# First, since torch may load the backend by itself while it is being imported.
import torch  # noqa: F401

from torch_npu_sim._registration import register

register()

from npu_sim_tools.findings import Finding, Kind, Location
from torch_npu_sim._chip import use_chip
from torch_npu_sim.tracing import Trace, trace

__all__ = ["Finding", "Kind", "Location", "Trace", "trace", "use_chip"]
