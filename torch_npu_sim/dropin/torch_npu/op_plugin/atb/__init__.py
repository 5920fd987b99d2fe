"""Where torch_npu loads ATB's ops."""

from torch_npu_sim._not_simulated import explain_missing_names

from . import _atb_ops  # noqa: F401

explain_missing_names(globals())
