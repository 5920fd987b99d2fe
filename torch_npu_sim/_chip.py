"""Another chip for a block of code."""

import contextlib
from collections.abc import Iterator

from torch_npu_sim import _C


@contextlib.contextmanager
def use_chip(
    name: str | int, saturate: bool | None = None, strict: bool | None = None
) -> Iterator[None]:
    """Simulate the chip `name` inside the block, on every thread of the process.

    `saturate` chooses the mode; by default the chip takes the one that the environment gives it.
    `strict=False` lifts the chip's refusals. Tensors stay valid across the change. The block starts
    with clear overflow flags, and the outer flags return when it ends.
    """
    override = _C.override_chip(str(name), saturate, strict)
    try:
        yield
    finally:
        override.close()
