"""Attention written out in float64, and the caches that its ops read."""

import torch

from support import assert_near, to_device


def halves(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def on_card(op, *args, **options):
    args, options = to_device((args, options))
    return op(*args, **options)


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def later(queries, keys):
    """The keys after each query, where the last query is at the last key."""
    return torch.ones(queries, keys, dtype=torch.bool).triu(1 + keys - queries)


def attention(q, k, v, scale=1.0, hidden=None, bias=0, sink=None):
    """One sequence of [tokens, heads, size]. Returns its output and its log-sum-exp."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = scale * q @ k.mT + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if sink is not None:
        lse = lse.logaddexp(sink.double().view(-1, 1, 1))
    return ((scores - lse).exp() @ v).transpose(0, 1), lse.transpose(0, 1)


def packed_attention(q, k, v, queries, keys, hidden=None, **options):
    """Sequences of these lengths, end to end. `hidden` makes a mask from two lengths."""
    results = [
        attention(*own, hidden=hidden and hidden(len(own[0]), len(own[1])), **options)
        for own in zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    ]
    return [torch.cat(each) for each in zip(*results, strict=True)]


def paged(tokens, lengths, block_size=16):
    """A cache that holds these sequences in its blocks from last to first, and its table."""
    columns = -(-max(lengths) // block_size)
    cache = torch.full((len(lengths), columns * block_size, *tokens.shape[1:]), 99).to(tokens)
    for row, own in zip(cache, tokens.split(lengths), strict=True):
        row[: len(own)] = own
    table = torch.arange(len(lengths) * columns, dtype=torch.int32).flip(0).view(-1, columns)
    return cache.view(-1, block_size, *tokens.shape[1:]).flip(0), table


def in_nz_order(cache):
    return cache.flatten(2).unflatten(2, (-1, 32 // cache.itemsize)).transpose(1, 2).contiguous()


def assert_rounded(actual, exact):
    """One rounding is all the error allowed."""
    rtol = torch.finfo(actual.dtype).eps / 2 + 1e-5
    assert_near(actual.detach().cpu().double(), exact.double(), rtol=rtol, atol=2e-5)
