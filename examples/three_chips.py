"""One fp16 program, and each chip's answers."""

import torch

import torch_npu_sim

for chip in ("Ascend910A", "Ascend910B3", "Ascend950"):
    with torch_npu_sim.use_chip(chip):
        x = torch.tensor([12.0, -1.0], dtype=torch.float16, device="npu")
        y = x.exp() * x.sqrt()
        print(
            f"{chip:12} INF_NAN={torch.utils.is_support_inf_nan()!s:5}  y={y.tolist()!s:15}"
            f"max={y.max().item()!s:8} finite={y.isfinite().all().item()}"
        )
