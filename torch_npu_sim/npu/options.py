"""Settings that change how a real chip runs an op. They are stored, and have no other effect."""

from torch_npu_sim import _C

_jit_compile: bool | None = None


def set_compile_mode(jit_compile: bool = False) -> None:
    global _jit_compile
    _jit_compile = jit_compile


def is_jit_compile_false() -> bool:
    default = _C.rules().chip.family.jit_compile_default
    return not (default if _jit_compile is None else _jit_compile)
