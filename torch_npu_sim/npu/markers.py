"""torch.npu.mstx: named marks and ranges, which show in a profiler's trace."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch
from torch.profiler import record_function

_ids = itertools.count(1)
_open: dict[int, record_function] = {}
_pushed = threading.local()


def _stack(domain: str) -> list[int]:
    stack: list[int] = vars(_pushed).setdefault(domain, [])
    return stack


class mstx:
    """As in torch_npu, a bad argument never raises. Streams all run on the host's one timeline."""

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message))

    @staticmethod
    def range_start(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        if not message or not isinstance(message, str):
            return 0
        range_id = next(_ids)
        _open[range_id] = record_function(message)
        _open[range_id].__enter__()  # type: ignore[no-untyped-call]
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if isinstance(range_id, int) and range_id in _open:
            _open.pop(range_id).__exit__(None, None, None)

    @staticmethod
    def range_push(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        """Returns the depth of the range, from 0, or -1 on failure. So does `range_pop`."""
        if not (range_id := mstx.range_start(message)):
            return -1
        _stack(domain).append(range_id)
        return len(_stack(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        if not _stack(domain):
            return -1
        mstx.range_end(_stack(domain).pop())
        return len(_stack(domain))

    @staticmethod
    @contextlib.contextmanager
    def mstx_range(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> Iterator[None]:
        """A decorator."""
        range_id = mstx.range_start(message)
        try:
            yield
        finally:
            mstx.range_end(range_id)
