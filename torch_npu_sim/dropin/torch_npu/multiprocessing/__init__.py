"""Device tensors between processes."""

from torch_npu_sim._not_simulated import explain_missing_names

from . import reductions  # noqa: F401

explain_missing_names(globals())
