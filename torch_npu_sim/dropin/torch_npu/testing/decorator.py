"""One test for each dtype and format."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim.testing.variants import Dtypes, Formats, instantiate_tests  # noqa: F401

explain_missing_names(globals())
