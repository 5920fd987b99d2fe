"""Collects findings: what a chip hides or refuses, and the line that caused it."""

import contextlib
from collections.abc import Iterator

from torch_npu_sim.tracing import session
from torch_npu_sim.tracing.collector import Trace

__all__ = ["Trace", "trace"]


@contextlib.contextmanager
def trace(stop_at_refusal: bool = False) -> Iterator[Trace]:
    """Collect findings from every thread inside the block.

    An op that the chip refuses is recorded and then runs, so that one run lists them all. With
    `stop_at_refusal` it is recorded and then raises the chip's error.
    """
    collector = Trace(stop_at_refusal)
    session.attach(collector)
    try:
        yield collector
    finally:
        session.detach(collector)
