"""Profiling that a file or a daemon turns on from outside. It can only be imported."""

from torch_npu_sim._not_simulated import explain_missing_names

explain_missing_names(globals())
