"""Trains a small transformer to count, with mixed precision.

npu-sim run --soc Ascend910A examples/train_transformer.py
"""

import torch
import torch_npu  # noqa: F401
from torch import nn

VOCABULARY, LENGTH, WIDTH = 32, 16, 64


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        return self.head(self.encoder(self.embed(tokens), mask))


torch.manual_seed(0)
model = Counter().npu()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.npu.amp.GradScaler(init_scale=2.0**22)

for step in range(101):
    tokens = ((torch.randint(VOCABULARY, (16, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY).npu()
    with torch.autocast("npu"):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 25 == 0:
        print(f"{torch.npu.get_device_name()} step {step}: loss {loss.item():.3f}")
