"""A mask of -Inf is no overflow, and hides none."""

import hypothesis
import pytest
import torch
import torch_npu
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from support import INF, npu, run_code
from torch_npu_sim import Kind, trace, use_chip

# Each takes a square x and a mask of its shape. Row i of the result overflows if row i of x is
# huge, and it is the only row that does.
MASKED = {
    "add": lambda x, mask: torch.add(mask, x, alpha=4),
    "addcmul_": lambda x, mask: mask.addcmul_(x, x),
    "addmm": lambda x, mask: torch.addmm(mask, x, torch.ones_like(x)),
    "addmm_": lambda x, mask: mask.addmm_(x, torch.ones_like(x)),
    "baddbmm": lambda x, mask: torch.baddbmm(mask[None], x[None], x[None].mT),
    "linear": lambda x, mask: F.linear(x, torch.ones_like(x), mask[0]),
    "conv1d": lambda x, mask: F.conv1d(x[..., None], torch.ones_like(x)[..., None], mask[0]),
    "sum": lambda x, mask: torch.cat([mask, x]).sum(1),
    "cumsum": lambda x, mask: torch.cat([mask, x]).cumsum(1),
    "cumsum_": lambda x, mask: torch.cat([mask, x]).cumsum_(1),
    "mm": lambda x, mask: torch.cat([mask, x]) @ torch.ones_like(x),
    "index_add_": lambda x, mask: mask.index_add_(0, torch.arange(len(x)).npu(), x, alpha=4),
    "foreach": lambda x, mask: torch._foreach_mul([mask, x], 4),
    "swiglu": lambda x, mask: torch_npu.npu_swiglu(
        torch.cat([torch.cat([x, x], 1), torch.cat([torch.ones_like(x), mask], 1)])
    ),
}


def overflows(chip, function):
    """Whether a trace reports one. On a chip that saturates, the flag must agree without one."""
    with use_chip(chip), trace() as traced:
        function()
    answers = {any(finding.kind == Kind.OVERFLOW for finding in traced.findings)}
    if chip != "950":
        with use_chip(chip):
            function()
            answers.add(torch.npu.get_npu_overflow_flag())
    (answer,) = answers
    return answer


@pytest.mark.parametrize("chip", ["950", "310P3"])
@pytest.mark.parametrize("name", MASKED)
@hypothesis.settings(max_examples=15)
@hypothesis.given(size=st.integers(3, 40), seed=st.integers(0, 999), planted=st.booleans())
def test_an_overflow_beside_a_mask_is_found_and_a_mask_alone_is_not(
    chip, name, size, seed, planted
):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(size, size, generator=generator).half() + 0.5
    hidden = torch.rand(size, size, generator=generator) < 0.5
    hidden[:, 0], hidden[:, 1] = True, False
    mask = torch.zeros_like(x).masked_fill(hidden, -INF)
    if planted:
        x[seed % size] = 30000
    assert overflows(chip, lambda: MASKED[name](x.npu(), mask.npu())) == planted


@pytest.mark.parametrize("chip", ["950", "910A"])
@pytest.mark.parametrize("scale", [1, 600])
def test_causal_attention(chip, scale):
    attention = nn.MultiheadAttention(16, 2).half().npu()
    x = (torch.randn(8, 2, 16) * scale).half().npu()
    mask = nn.Transformer.generate_square_subsequent_mask(8).half().npu()
    assert overflows(chip, lambda: attention(x, x, x, attn_mask=mask)) == (scale == 600)


@pytest.mark.parametrize(
    ("function", "finite"),
    [
        (torch.norm, True),
        (torch.std, True),
        (lambda w: w.norm(3), True),
        (lambda w: F.normalize(w, dim=0).sum(), True),
        (lambda w: w.pow(w + 2).sum(), True),
        (lambda w: w.pow(torch.zeros_like(w)).sum(), True),
        (lambda w: w.sqrt().sum(), False),
        (lambda w: w.square().sum().sqrt(), False),
    ],
)
def test_a_formula_that_masks_its_own_division_by_zero(function, finite):
    host, w = torch.zeros(3, requires_grad=True), npu([0] * 3, torch.float32).requires_grad_()
    function(host).backward()
    assert host.grad.isfinite().all() == finite
    assert overflows("950", lambda: function(w).backward()) != finite


def test_a_finding_takes_no_memory_in_proportion_to_the_tensor():
    run_code(
        """
        import resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        mask = torch.full((50, 2**20), -torch.inf, dtype=torch.half, device="npu")
        mask[0, 0] = 60000
        with torch_npu_sim.trace() as traced:
            mask[0] * 1
            before = peak()
            mask * 2
        assert len(traced.findings) == 1
        assert peak() - before < 2 * 100, peak() - before
        """
    )
