"""The names that libraries take from torch_npu's extension module."""

from torch_npu_sim._not_simulated import explain_missing_names

from . import _distributed_c10d  # noqa: F401

explain_missing_names(globals())
