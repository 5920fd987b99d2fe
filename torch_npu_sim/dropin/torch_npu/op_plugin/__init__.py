"""Where torch_npu loads its ops."""

from torch_npu_sim._not_simulated import explain_missing_names

from . import atb  # noqa: F401

explain_missing_names(globals())
