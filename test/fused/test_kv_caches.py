"""Copying tokens into the blocks of a KV cache, and out again."""

import pytest
import torch
import torch_npu

from support import assert_same
from support.attention import halves, in_nz_order, ints, on_card, paged

SLOTS = ints([17, -1, 0, 47])


def holding(tokens):
    cache = tokens.new_zeros(48, *tokens.shape[1:])
    cache[[17, 0, 47]] = tokens[[0, 2, 3]]
    return cache.unflatten(0, (3, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("mode", ["Norm", "PA_NZ"])
def test_scatter_skips_padding(dtype, mode):
    tokens = torch.randint(-8, 8, (2, 4, 2, 32)).float()
    expected = [holding(x).to(dtype) for x in tokens]
    expected = [in_nz_order(x) if mode == "PA_NZ" else x for x in expected]
    blank = torch.zeros(3, 2, *expected[0].shape[1:]).to(dtype).npu()
    arguments = *tokens.to(dtype).npu(), *blank.unbind(1), SLOTS.npu()
    copies = torch_npu.npu_scatter_pa_kv_cache_functional(*arguments, cache_mode=mode)
    assert not blank.cpu().float().any()
    torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode=mode)
    for caches in (copies, blank.cpu().unbind(1)):
        assert_same([x.cpu().float() for x in caches], [x.float() for x in expected])


def test_the_other_scatters():
    key, value = halves(2, 4, 2, 16)
    caches, slots = torch.zeros(4, 3, 16, 2, 16).half().npu(), SLOTS.npu()
    torch_npu._npu_reshape_and_cache(key.npu(), value.npu(), caches[0], caches[1], slots)
    torch_npu._npu_reshape_and_cache_siso(key.npu(), caches[2], slots)
    torch_npu.npu_scatter_pa_cache(value.npu(), slots, key_cache=caches[3])
    assert_same(caches, torch.stack([holding(key), holding(value)] * 2))


def test_gather():
    key, value = halves(2, 25, 2, 8)
    (key_cache, table), (value_cache, _) = paged(key, [5, 20]), paged(value, [5, 20])
    caches = key_cache.npu(), value_cache.npu(), table.npu()
    assert_same(torch_npu.atb.npu_paged_cache_load(*caches, ints([5, 20]).npu()), (key, value))
    out = torch.empty(2, 25, 2, 8).half().npu()
    totals = ints([0, 5, 25]).npu()
    torch_npu.npu_gather_pa_kv_cache(*caches, totals, *out, is_seq_lens_cumsum=True)
    assert_same(out, torch.stack([key, value]))


def test_gather_reads_zeros_from_a_block_that_does_not_exist():
    cache, tokens = halves(2, 4, 1, 8), halves(12, 1, 8)
    op = torch_npu.npu_gather_pa_kv_cache_functional
    key, _ = on_card(
        op, cache, cache, ints([[0, 1, 9]]), ints([12]), tokens, tokens, seq_offset=ints([4])
    )
    assert_same(key, torch.cat([cache[1], torch.zeros_like(tokens[4:])]))


def test_bad_calls():
    tokens, cache = halves(4, 2, 16), halves(3, 16, 2, 16)
    for message, arguments in {
        "slot 48 is out of range": (tokens, cache, SLOTS + 1),
        "do not fit 3 slots": (tokens, cache, SLOTS[:3]),
        "cannot hold": (tokens.float(), cache, SLOTS),
        "int32 or int64": (tokens, cache, SLOTS.float()),
        "key_cache must be": (tokens, cache[..., :8], SLOTS),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            on_card(torch_npu._npu_reshape_and_cache_siso, *arguments)
    with pytest.raises(RuntimeError, match="more than the 4 tokens"):
        on_card(
            torch_npu.npu_gather_pa_kv_cache, cache, cache, ints([[0]]), ints([5]), tokens, tokens
        )
