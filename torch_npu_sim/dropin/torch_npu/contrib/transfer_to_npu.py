"""Importing this sends a program that was written for CUDA to the npu device."""

from torch_npu_sim._not_simulated import explain_missing_names
from torch_npu_sim._patches import cuda_to_npu

explain_missing_names(globals())
cuda_to_npu.patch()
