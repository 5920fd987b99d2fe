"""Warns about libraries that looked for an NPU before the simulator was imported."""

import contextlib
import functools
import re
import sys
import warnings
from types import ModuleType
from typing import Any

import torch

_ANSWER_NAME = re.compile(r"(^|_)(npu_(is_)?available|has_(torch_)?npu)$", re.IGNORECASE)
_CACHED_FUNCTION = type(functools.cache(len))
_SKIPPED = {*sys.stdlib_module_names, "__main__", "__mp_main__", "numpy", "torch", "torch_npu_sim"}


def _is_stale(answer: Any) -> bool:
    # Neither the library's errors nor a bad setting may break our import.
    with contextlib.suppress(Exception):
        if torch.get_device_module("npu").is_available():
            return answer is False or (answer.cache_info().currsize > 0 and not answer())
    return False


def _remembers_no_npu(module: ModuleType) -> bool:
    """Whether it keeps that answer in a constant or a cached function, under a customary name."""
    namespace = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module.
    if getattr(namespace.get("__spec__"), "_initializing", False):
        return False  # It is importing us, and has yet to settle its answer.
    return any(
        _ANSWER_NAME.search(name) and _is_stale(value)
        for name, value in list(namespace.items())
        if value is False or type(value) is _CACHED_FUNCTION
    )


def warn_if_imported_late() -> None:
    misled = {
        package
        for name, module in list(sys.modules.items())
        if (package := name.partition(".")[0]) not in _SKIPPED
        and issubclass(type(module), ModuleType)
        and _remembers_no_npu(module)
    }
    if misled:
        warnings.warn(
            f"torch_npu_sim was imported after {', '.join(sorted(misled))}, which found no NPU and "
            "will not look again, so the program may run on the CPU. Put `import torch_npu_sim` "
            "before the other imports, or start the program with `npu-sim run`.",
            stacklevel=4,  # The line that imports us.
        )
