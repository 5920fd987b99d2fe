"""The steps before latent attention: projecting, normalising, rotating and caching."""

import pytest
import torch
import torch_npu

from support import assert_near, assert_same, to_device
from support.attention import assert_rounded, halves, in_nz_order, on_card


def normed(x, gamma):
    return torch.nn.functional.rms_norm(x.double(), gamma.shape, gamma.double(), 1e-5)


def turned(x, cos, sin):
    even, odd = x.double()[..., ::2], x.double()[..., 1::2]
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


def to_int8(x):
    return x.round().clamp(-128, 127).char()


def rope_cache_inputs():
    return halves(2, 1, 3, 48), halves(32), *halves(2, 2, 1, 3, 16)


@pytest.mark.parametrize(
    ("mode", "index", "slots"),
    [
        ("Norm", [[0, 3, -1], [1, 2, 0]], [0, 3, -1, 5, 6, 4]),
        ("PA", [7, 0, -1, 2, 4, 5], [7, 0, -1, 2, 4, 5]),
        ("PA_NZ", [7, 0, -1, 2, 4, 5], [7, 0, -1, 2, 4, 5]),
        ("PA_BLK_BNSD", [4, -1], [4, 5, 6, -1, -1, -1]),
        ("PA_BLK_NZ", [4, 0], [4, 5, 6, 0, 1, 2]),
    ],
)
def test_rope_cache(mode, index, slots):
    kv, gamma, cos, sin = inputs = rope_cache_inputs()
    shape = (2, 1, 4) if mode == "Norm" else (2, 4, 1)
    caches = [torch.zeros(*shape, size).half().npu() for size in (16, 32)]
    results = torch_npu.npu_kv_rmsnorm_rope_cache(
        *to_device(inputs), torch.tensor(index).npu(), *caches, cache_mode=mode, is_output_kv=True
    )
    assert_rounded(results[2], turned(kv[..., 32:], cos, sin))
    assert_rounded(results[3], normed(kv[..., :32], gamma))
    for cache, returned, rows in zip(caches, results[:2], results[2:], strict=True):
        expected = torch.zeros(9, rows.size(3)).half()
        expected[slots] = rows.cpu().flatten(0, 2)
        expected = expected[:8].view(2, 4, -1)
        assert_same(
            cache.flatten(), (in_nz_order(expected) if "NZ" in mode else expected).flatten()
        )
        assert returned.data_ptr() == cache.data_ptr()


def test_rope_cache_with_values_of_their_own_in_int8():
    kv, _, cos, sin = rope_cache_inputs()
    gamma, v, scale, offset = halves(48), halves(2, 1, 3, 8), torch.rand(48) * 50, torch.rand(48)
    caches = (torch.zeros(2, 1, 3, size).char() for size in (48, 8))
    options = {"v": v, "k_rope_scale": scale, "k_rope_offset": offset, "c_kv_scale": scale[:8]}
    op, index = torch_npu.npu_kv_rmsnorm_rope_cache_v2_functional, torch.arange(3).repeat(2, 1)
    results = on_card(op, kv, gamma, cos, sin, index, *caches, **options)
    key = normed(kv, gamma)
    key = torch.cat([turned(key[..., :16], cos, sin), key[..., 16:]], 3)
    assert_rounded(results[0], key)
    assert_same(results[1:], (v, to_int8(key * scale + offset), to_int8(v * scale[:8])))


@pytest.mark.parametrize(
    ("index", "mode", "message"),
    [
        ([0, 1, 2, 3, 4, 8], "PA", "slot 8 is out of range"),
        ([0, 1, 2, 0, 1, 1], "Norm", "index holds 2"),
        ([0, 1], "PA", "index must have 6 items"),
        ([0, 8], "PA_BLK_NZ", "slot 10 is out of range"),
        ([0], "NZ", "cache_mode must be"),
    ],
)
def test_bad_rope_cache_calls(index, mode, message):
    caches = halves(2, 4, 1, 16), halves(2, 4, 1, 32)
    with pytest.raises(RuntimeError, match=message):
        on_card(
            torch_npu.npu_kv_rmsnorm_rope_cache_v2,
            *rope_cache_inputs(),
            torch.tensor(index),
            *caches,
            cache_mode=mode,
        )


def by_rows(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return to_int8(x / scale), scale


class Prolog:
    """Three tokens, two heads of 8 + 16 features, and 32 latent features."""

    def __init__(self, weight_quant_mode):
        self.options = {"weight_quant_mode": weight_quant_mode, "query_norm_flag": True}
        self.options |= {"cache_index": torch.tensor([2, 0, 1]), "qc_qr_scale": 2, "kc_scale": 0.5}
        self.arguments = []
        x = self.add((3, 16), "x", weight_quant_mode == 2)
        down = self.add((16, 8), "w_dq", weight_quant_mode == 2)
        up = self.add((8, 48), "w_uq_qr", weight_quant_mode >= 1)
        to_latent = self.add((2, 8, 32))
        keys = x @ self.add((16, 48), "w_dkv_kr", weight_quant_mode == 2)
        query_gamma, key_gamma, sin, cos = map(self.add, [(8,), (32,), (3, 16), (3, 16)])

        compressed = 2 * normed(x @ down, query_gamma)
        self.norm, scale = by_rows(compressed) if weight_quant_mode else (compressed.bfloat16(), 1)
        heads = (self.norm.double() * scale @ up).view(3, 2, 24)
        self.query = torch.einsum("tnd,ndh->tnh", heads[..., :8].bfloat16().double(), to_latent)
        self.query_rope = turned(heads[..., 8:], cos[:, None], sin[:, None])
        self.latent = (normed(keys[:, :32], key_gamma) / 2)[[1, 2, 0]]
        self.key_rope = turned(keys[:, 32:], cos, sin)[[1, 2, 0]]

    def add(self, shape, name="", quantised=False):
        if not quantised:
            self.arguments.append(halves(*shape, dtype=torch.bfloat16))
            return self.arguments[-1].double()
        self.arguments.append(torch.randint(-99, 99, shape).char())
        scale = torch.rand((shape[0], 1) if name == "x" else (1, shape[1])) / 50
        self.options[f"dequant_scale_{name}"] = scale
        return self.arguments[-1] * scale.double()

    def __call__(self, dtypes=(torch.bfloat16,) * 2, size=32, **options):
        caches = [
            torch.zeros(1, 3, 1, n).to(t).npu() for n, t in zip((size, 16), dtypes, strict=True)
        ]
        results = torch_npu.npu_mla_prolog_v3(
            *to_device(self.arguments), *caches, **to_device(self.options | options)
        )
        return *results, *(cache.cpu()[0, :, 0] for cache in caches)


@pytest.mark.parametrize("weight_quant_mode", [0, 1, 2])
def test_prolog(weight_quant_mode):
    prolog = Prolog(weight_quant_mode)
    query, query_rope, query_scale, norm, _, latent, key_rope = prolog()
    assert query_scale is None
    assert_same(norm, prolog.norm)
    assert_rounded(query, prolog.query)
    assert_rounded(query_rope, prolog.query_rope)
    assert_rounded(latent, prolog.latent)
    assert_rounded(key_rope, prolog.key_rope)


def test_prolog_with_an_int8_query_and_cache():
    prolog, scale = Prolog(2), torch.tensor([40.0])
    options = {"kv_cache_quant_mode": 1, "query_quant_mode": 1, "quant_scale_ckv": scale}
    query, query_rope, query_scale, *_, latent, _ = prolog((torch.int8, torch.bfloat16), **options)
    exact, exact_scale = by_rows(prolog.query.bfloat16().float())
    assert_same((query, latent), (exact, to_int8(prolog.latent * 40)))
    assert_rounded(query_scale, exact_scale)
    assert_rounded(query_rope, prolog.query_rope.bfloat16().double() * 40 / exact_scale)


def test_prolog_with_a_cache_in_tiles():
    prolog = Prolog(1)
    options = {"kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
    cache = prolog((torch.int8, torch.bfloat16), 72, tile_size=16, **options)[-2]
    codes, scales = by_rows(prolog.latent.view(3, 2, 16))
    assert_same(cache[:, :32], codes.flatten(1))
    assert_rounded(cache[:, 32:64].view(torch.bfloat16), prolog.key_rope)
    assert_near(cache[:, 64:].view(torch.float32), scales.flatten(1).float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_index": torch.tensor([0, 1, 3])}, "slot 3 is out of range"),
        ({"cache_index": None}, "cache_index must be a tensor"),
        ({"size": 16}, "do not fit 3 slots"),
        ({"weight_quant_mode": 1}, "does not fit an input"),
        ({"weight_quant_mode": 3}, "not simulated"),
    ],
)
def test_bad_prolog_calls(options, message):
    with pytest.raises(RuntimeError, match=message):
        Prolog(0)(**options)
