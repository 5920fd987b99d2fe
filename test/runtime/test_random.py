"""Generators."""

import pickle

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from support import assert_same


@pytest.mark.parametrize(
    "draw",
    [
        lambda device: torch.randn(50, device=device),
        lambda device: torch.randperm(50, device=device),
        lambda device: torch.randint_like(torch.empty(50, device=device), 9),
        lambda device: torch.ones(50, device=device).multinomial(20),
        lambda device: torch.nn.functional.dropout(torch.ones(50, device=device)),
        lambda device: torch.nn.functional.rrelu(-torch.ones(50, device=device), training=True),
        lambda device: torch.bernoulli(torch.ones(50, device=device), 0.5),
        lambda device: torch.normal(0, 1, (50,), device=device),
    ],
)
def test_each_card_has_its_own_random_stream(draw):
    host_state, states = torch.get_rng_state(), torch.npu.get_rng_state_all()
    first = draw("npu:1")
    assert not torch.equal(draw("npu:1"), first)
    assert_same((torch.get_rng_state(), torch.npu.get_rng_state(0)), (host_state, states[0]))
    torch.npu.set_rng_state_all(states)
    assert_same(draw("npu:1"), first)


def test_successive_ops_draw_independent_uniform_numbers():
    draws = torch.stack([torch.rand(1000, device="npu") for _ in range(200)]).cpu()
    # Each bound is over five standard deviations.
    assert abs(draws.mean() - 1 / 2) < 0.004
    assert abs(draws.var() - 1 / 12) < 0.001
    assert (draws.corrcoef() - torch.eye(200)).abs().max() < 0.18
    assert torch.npu.get_rng_state().view(torch.int64).tolist() == [0, 4 * 200]


def test_explicit_generators():
    generator = torch.Generator("npu").manual_seed(3)
    twins = [generator.clone_state(), pickle.loads(pickle.dumps(generator))]
    torch.npu.manual_seed(3)
    expected = torch.rand(5, device="npu")
    for each in (generator, *twins):
        assert_same(torch.rand(5, device="npu", generator=each), expected)
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(5, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.rand(5, generator=generator)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@hypothesis.settings(max_examples=20)
@hypothesis.given(seed=st.integers(0, 2**32 - 2))
@hypothesis.example(seed=0)
def test_the_cpu_and_each_card_draw_independently(draw, seed):
    def first_draws(seed, device):
        torch.manual_seed(seed)
        return [draw(4000, device=device).cpu() for _ in range(2)]

    sources = [(seed, "cpu"), (seed, "npu:0"), (seed + 1, "npu:1"), (seed + 2**32, "npu:0")]
    draws = torch.stack([each for source in sources for each in first_draws(*source)])
    # Five standard deviations.
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 0.08
    assert draws.ne(0).all()


def test_cards_with_one_seed_draw_alike():
    """As real cards do, which tensor parallel training relies on."""
    assert_same(torch.rand(9, device="npu:0"), torch.rand(9, device="npu:1"))


def test_a_version_1_state_loads():
    """It is the seed and the offset, as two little-endian 64-bit words."""
    torch.npu.set_rng_state(torch.tensor([7, *[0] * 7, 8, *[0] * 7], dtype=torch.uint8))
    resumed = torch.rand(9, device="npu")
    torch.npu.manual_seed(7)
    assert_same([torch.rand(9, device="npu") for _ in range(3)][2], resumed)
