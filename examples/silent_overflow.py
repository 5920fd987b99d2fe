"""Attention scores that outgrow fp16. An Ascend950 shows NaN; an Ascend910A shows nothing.

npu-sim check --soc Ascend910A --soc Ascend950 examples/silent_overflow.py
"""

import torch
from torch import nn


class Attention(nn.Module):
    def forward(self, x):
        scores = x @ x.mT / x.size(-1) ** 0.5
        return scores.softmax(-1) @ x


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), Attention(), nn.Linear(64, 8)).half().npu()
batch = torch.randn(16, 64).half().npu()
for step in range(40):
    output = model(batch * 1.13**step)
print("all finite:", output.isfinite().all().item())
