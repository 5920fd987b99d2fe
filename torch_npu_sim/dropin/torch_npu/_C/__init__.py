"""The names that libraries take from torch_npu's extension module."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.npu.graphs import weak_ref_tensor as _weak_ref_tensor  # noqa: F401
from torch_npu_sim.npu.options import get_option as _npu_getOption  # noqa: F401
from torch_npu_sim.npu.options import set_option as _npu_setOption  # noqa: F401

from . import _distributed_c10d  # noqa: F401

explain_missing_names(globals())
