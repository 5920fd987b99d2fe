"""The code behind `torch.npu`. dropin/torch_npu/npu gives it torch_npu's names."""

from torch_npu_sim.npu import amp

__all__ = ["amp"]
