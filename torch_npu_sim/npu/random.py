"""Each card's random generator. Drawing from one leaves the CPU's stream alone."""

from collections.abc import Iterable

import torch

from npu_sim_tools._native import MAX_CARDS
from torch_npu_sim import _C
from torch_npu_sim.npu.devices import Device, device_count, existing_card


def _generator(device: Device) -> torch.Generator:
    _C.init()
    return _C.default_generator(existing_card(device))


def _is_in_bad_fork() -> bool:
    """torch.manual_seed asks this, and leaves the device alone if so."""
    return _C.in_bad_fork()


def manual_seed(seed: int) -> None:
    _C.default_generator(-1).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    # torch.manual_seed calls this, perhaps before the program has set the number of cards.
    for card in range(device_count() if _C.is_initialized() else MAX_CARDS):
        _C.default_generator(card).manual_seed(int(seed))


def seed() -> None:
    _C.default_generator(-1).seed()


def seed_all() -> None:
    manual_seed_all(_C.default_generator(-1).seed())


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(card) for card in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for card, state in enumerate(new_states):
        set_rng_state(state, card)


def _get_rng_state_offset(device: Device = "npu") -> int:
    return _generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: Device = "npu") -> None:
    _generator(device).set_offset(offset)
