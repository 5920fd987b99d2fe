"""The narrow number formats in float64, written apart from the simulator's codec."""

import pytest
import torch
import torch_npu

from support import assert_near, to_device
from torch_npu_sim import use_chip

E4M3, E5M2, FP4, E8M0 = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch_npu.float4_e2m1fn_x2,
    torch_npu.float8_e8m0fnu,
)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
FP4_VALUES = torch.cat([FP4_VALUES, -FP4_VALUES])


def on_chip(name):
    @pytest.fixture
    def chip():
        with use_chip(name):
            yield

    return chip


def run(name, *args, **options):
    """Calls an op on the card, with arguments and results on the host."""
    args, options = to_device((args, options))
    results = getattr(torch_npu, name)(*args, **options)
    if isinstance(results, torch.Tensor):
        return results.cpu()
    return [None if result is None else result.cpu() for result in results]


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def scales(*shape):
    """They have so few bits that neither bf16 nor an encoded scale rounds them."""
    return torch.randint(1, 64, shape) / 512


def encoded(scale):
    return scale.view(torch.int32).long()


def packed(codes, dtype=torch.int32):
    nibbles = codes.to(torch.uint8) & 15
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous().view(dtype)


def unpacked(stored):
    data = stored.view(torch.uint8).long()
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def int4_values(stored):
    return (unpacked(stored) ^ 8) - 8


def spread(blocks, axis, size, length):
    return blocks.double().repeat_interleave(size, axis).narrow(axis, 0, length)


def mx_values(stored, scale, axis=-1):
    values = stored.double() if stored.dtype in (E4M3, E5M2) else FP4_VALUES[unpacked(stored)]
    axis %= values.dim()
    exponents = scale.view(torch.uint8).movedim(-1, axis + 1).flatten(axis, axis + 1)
    return values * spread(2 ** (exponents.double() - 127), axis, 32, values.shape[axis])


def random_mx(rows, length, dtype=E4M3):
    """Values in blocks along the last axis, their scales, and the numbers that they stand for."""
    codes = torch.randint(16, (rows, length))
    stored = packed(codes, torch.uint8) if dtype == FP4 else FP4_VALUES[codes].to(dtype)
    scale = torch.randint(124, 129, (rows, -(-length // 64), 2), dtype=torch.uint8)
    return stored, scale, mx_values(stored, scale)


def nearest(x, dtype):
    if dtype != FP4:
        return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).double()
    even_first = FP4_VALUES[[0, 2, 4, 6, 1, 3, 5, 7]]
    return even_first[(x.abs()[..., None] - even_first).abs().argmin(-1)] * x.sign()


def mx_rounded(x, dtype, axis=-1, rounds_up=False):
    most = 6 if dtype == FP4 else torch.finfo(dtype).max

    def block_rounded(block):
        peak = block.abs().amax(axis, keepdim=True)
        exponent = peak.log2().floor() - int(torch.tensor(most).log2())
        scale = 2 ** ((peak / most).log2().ceil() if rounds_up else exponent)
        return nearest(block / scale, dtype) * scale

    return torch.cat([block_rounded(block) for block in x.double().split(32, axis)], axis)


def assert_rounded(result, exact):
    """One rounding to its dtype, after sums in fp32."""
    rtol = torch.finfo(result.dtype).eps / 2 + 1e-6
    assert_near(result.double(), exact, rtol=rtol, atol=2e-6 * exact.abs().max().item())


def assert_whole(codes, exact, most=127):
    """The nearest integers, where fp32 may take a near tie either way."""
    assert_near(codes.double(), exact.clamp(-most - 1, most), rtol=0, atol=0.5001)


def assert_quantised_rows(codes, scale, exact, most=127):
    wanted = exact.abs().amax(-1) / most
    assert_near(scale.double(), wanted, rtol=1e-5, atol=0)
    assert_whole(codes, exact / wanted[..., None], most)
