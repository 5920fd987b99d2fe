"""Importing this gives Inductor the device. Here torch.compile has it from the start."""

from torch_npu_sim._not_simulated import explain_missing_names

explain_missing_names(globals())
