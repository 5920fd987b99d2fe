"""What programs.py times. Each function takes a device and returns the work to repeat."""

import functools

import torch
from timing import Work
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, past: torch.Tensor | None = None) -> torch.Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past, k], 2), torch.cat([past, v], 2)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def _training(model: nn.Module, x: torch.Tensor, device: str, amp: bool = False) -> Work:
    model, x = model.to(device), x.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        with torch.autocast(device, torch.float16, enabled=amp):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tiny_model(device: str) -> Work:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    return _training(model, torch.randn(8, 16), device)


def cnn(device: str) -> Work:
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, 32), (32, 64), (64, 128))
    ]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(2048, 10))
    return _training(model, torch.randn(32, 3, 32, 32), device)


def transformer(device: str, amp: bool = False, batch: int = 8) -> Work:
    model = nn.Sequential(*(Block(256) for _ in range(4)))
    return _training(model, torch.randn(batch, 128, 256), device, amp)


def decoding(device: str, dtype: torch.dtype, batch: int) -> Work:
    blocks = [Block(768).to(device, dtype) for _ in range(4)]
    token, past = (
        torch.randn(s).to(device, dtype) for s in ((batch, 1, 768), (batch, 12, 200, 64))
    )

    @torch.no_grad()
    def step() -> torch.Tensor:
        return functools.reduce(lambda x, block: block(x, past), blocks, token)

    return step


def add(device: str, size: int) -> Work:
    return functools.partial(torch.add, *torch.ones(2, size).to(device))


def add_in_place(device: str, size: int) -> Work:
    return functools.partial(torch.Tensor.add_, *(torch.ones(size).to(device) for _ in range(2)))


def upload(device: str, size: int) -> Work:
    return functools.partial(torch.ones(size).to, device, copy=True)


def download(device: str, size: int) -> Work:
    return functools.partial(torch.ones(size, device=device).to, "cpu", copy=True)


def cast(device: str, size: int) -> Work:
    return torch.ones(size, device=device).half


def empty(device: str, size: int) -> Work:
    return functools.partial(torch.empty, size, device=device)


def zeros(device: str, size: int) -> Work:
    return functools.partial(torch.zeros, size, device=device)


def randn(device: str, size: int) -> Work:
    return functools.partial(torch.randn, size, device=device)


def dropout(device: str, size: int) -> Work:
    return functools.partial(F.dropout, torch.ones(size, device=device))


def adam(device: str, size: int, fused: bool | None = None) -> Work:
    weights = [torch.ones(size // 8, device=device, requires_grad=True) for _ in range(8)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return torch.optim.Adam(weights, fused=fused).step


def fused_adam(device: str, size: int) -> Work:
    return adam(device, size, fused=True)


def gradient_check(device: str, size: int) -> Work:
    grads = [torch.zeros(size // 8, device=device) for _ in range(8)]
    found, inv_scale = torch.zeros(1, device=device), torch.full((1,), 0.5, device=device)
    return lambda: torch._amp_foreach_non_finite_check_and_unscale_(grads, found, inv_scale)


# On the CPU, each fused op is the PyTorch code that it replaces.
def rms_norm(device: str, size: int) -> Work:
    x, gamma = torch.randn(size // 64, 64).to(device), torch.ones(64, device=device)
    if device == "cpu":
        return lambda: F.rms_norm(x, (64,), gamma)
    return lambda: torch.ops.npu.npu_rms_norm(x, gamma)


def swiglu(device: str, size: int) -> Work:
    x = torch.randn(size // 64, 64).to(device)
    if device == "cpu":
        return lambda: F.silu((halves := x.chunk(2, -1))[0]) * halves[1]
    return lambda: torch.ops.npu.npu_swiglu(x)


def rotary(device: str, size: int) -> Work:
    x, cos, sin = torch.randn(3, 1, size // 64, 64).to(device)
    if device == "cpu":
        return lambda: x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin
    return lambda: torch.ops.npu.npu_rotary_mul(x, cos, sin)


def attention(device: str, size: int) -> Work:
    q, k, v = torch.randn(3, 2, 8, max(int(size**0.5) // 8, 4), 64).to(device)
    if device == "cpu":
        return lambda: F.scaled_dot_product_attention(q, k, v)
    return lambda: torch.ops.npu.npu_fusion_attention(q, k, v, 8, "BNSD", scale=0.125)


SIZED = (
    add, add_in_place, upload, download, cast, empty, zeros, randn, dropout, adam, fused_adam,
    gradient_check, rms_norm, swiglu, rotary, attention,
)  # fmt: skip
