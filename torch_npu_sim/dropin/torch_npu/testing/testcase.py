"""The base class of the vendor's tests."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.testing.case import TestCase, run_tests  # noqa: F401

explain_missing_names(globals())
