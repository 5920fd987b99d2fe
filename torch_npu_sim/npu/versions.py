"""torch_npu's functions for the version of CANN."""

import re

from npu_sim_tools import cann

_TOOLKIT_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """The version of one part of CANN. As in torch_npu, it is empty for an unknown part."""
    if module == "DRIVER":
        return cann.DRIVER_VERSION
    return (cann.installed_version() or "") if module in _TOOLKIT_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    def order(text: str) -> list[int]:
        # 8.1.RC1 comes before 8.1.0.
        return [int(number) - 100 * bool(rc) for rc, number in re.findall(r"(RC)?(\d+)", text)[:3]]

    return order(get_cann_version(module)) >= order(version)


def describe_cann_version() -> str:
    """For `torch.version.cann` and `collect_env`."""
    return get_cann_version() or "not known"
