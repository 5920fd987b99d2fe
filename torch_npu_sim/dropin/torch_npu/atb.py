"""The newer ops of ATB, the vendor's library for transformers."""

from torch_npu_sim.npu import ops as _ops

__path__: list[str] = []  # See explain_missing_names.


def __getattr__(name: str) -> object:
    return globals().setdefault(name, _ops.exported_op(__name__, name))
