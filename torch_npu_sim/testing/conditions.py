"""Decorators that skip a test. They decide as it runs, so they follow `use_chip`."""

import functools
import re
import unittest
from collections.abc import Callable, Sequence
from typing import Any

from torch_npu_sim.npu.devices import device_count, get_device_name
from torch_npu_sim.npu.versions import _is_gte_cann_version

Test = Callable[..., Any]


def _skip_unless(holds: Callable[[], bool], reason: str) -> Callable[[Test], Test]:
    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not holds():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return run

    return decorate


def _series() -> str:
    """Such as Ascend910B for an Ascend910B3, and Ascend910_93 for an Ascend910_9392."""
    return re.sub(r"^(Ascend950|Ascend910_..|.{10}).*", r"\1", get_device_name(0))


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Test], Test]:
    return _skip_unless(lambda: _series() in supported_devices, f"Only run on {supported_devices}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[Test], Test]:
    reason = f"Only run on {module} {base_version} or greater"
    return _skip_unless(lambda: _is_gte_cann_version(base_version, module), reason)


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Test], Test]:
    reason = f"Needs {npu_number_needed} cards. NPU_SIM_DEVICES sets their number"
    return _skip_unless(lambda: device_count() >= npu_number_needed, reason)
