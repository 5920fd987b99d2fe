"""torch_npu loads ATB's ops on demand."""

from torch_npu_sim._not_simulated import explain_missing_names


def _register_atb_extensions() -> None:
    """Ours are registered with the device, so nothing is left to load."""


explain_missing_names(globals())
