"""torch_npu's version, which follows torch's."""

import torch

from torch_npu_sim._not_simulated import explain_missing_names

__version__ = torch.__version__.partition("+")[0]

explain_missing_names(globals())
