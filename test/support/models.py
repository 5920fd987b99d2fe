"""A healthy mixed-precision model that uses attention masks in each of the usual ways."""

import torch
from torch import nn

LENGTH, WIDTH, VOCABULARY = 12, 32, 16


class MaskedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0.05, batch_first=True)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        x = self.layer(self.embed(tokens), causal)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT / WIDTH**0.5
        lowest = (causal < 0).to(scores.dtype) * torch.finfo(scores.dtype).min
        for masked in (
            scores + causal.to(scores.dtype),
            scores.masked_fill(causal < 0, -torch.inf),
            scores + lowest + lowest,
            scores + ((causal < 0) * torch.finfo(torch.float32).min).to(scores.dtype),
        ):
            x = x + masked.softmax(-1) @ v
        x = x + nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], causal)[0]
        return self.head(x)


def train_masked_transformer(model, scaler, steps):
    """Teaches it to count, and returns the losses."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        tokens = ((torch.randint(VOCABULARY, (8, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY).npu()
        with torch.autocast("npu"):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
