"""The one part of torch_npu.contrib that is simulated is `transfer_to_npu`."""

from torch_npu_sim._not_simulated import explain_missing_names

explain_missing_names(globals())
