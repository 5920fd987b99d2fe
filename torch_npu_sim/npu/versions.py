"""torch_npu's two functions named `get_cann_version`."""

from npu_sim_tools import cann

_TOOLKIT_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """The version of one part of CANN. As in torch_npu, it is empty for an unknown part."""
    if module == "DRIVER":
        return cann.DRIVER_VERSION
    return (cann.installed_version() or "") if module in _TOOLKIT_MODULES else ""


def describe_cann_version() -> str:
    """For `torch.version.cann` and `collect_env`."""
    return get_cann_version() or "not known"
