"""Stands in for torch_npu while the simulator is active. See docs/drop_in.md."""

# ruff: noqa: F401

from torch_npu_sim.npu import ops as _ops
from torch_npu_sim.npu.dtypes import DType, unsupported_dtype
from torch_npu_sim.npu.formats import Format, get_npu_format
from torch_npu_sim.npu.tuning import erase_stream

from . import _C, atb, contrib, distributed, multiprocessing, npu, op_plugin, optim, profiler, utils
from .version import __version__

_ops.explain_missing_ops()


def __getattr__(name: str) -> object:
    if name in DType.__members__:
        return DType[name]
    return globals().setdefault(name, _ops.exported_op(__name__, name))
