"""Cards, streams, the numerics mode and the overflow flag."""

# ruff: noqa: F401

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.devices import (
    current_device,
    device,
    device_of,
    is_bf16_supported,
    set_device,
    synchronize,
)
from torch_npu_sim.npu.streams import (
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_npu_sim.npu.tuning import erase_stream as _erase_stream
from torch_npu_sim.npu.utils import *  # noqa: F403

explain_missing_names(globals())
