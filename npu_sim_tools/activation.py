"""Makes `torch_npu` and CANN visible, which nothing does until it is asked to.

The drop-in folder holds a `torch_npu` package and its distribution metadata, with the entry point
that has `import torch` register the device. Its `ascend-toolkit` stands in for CANN's folder.
"""

import os
import sys
from collections.abc import MutableMapping
from pathlib import Path

from npu_sim_tools import _native, cann

# Beside the compiled modules, since the build writes the metadata.
DROPIN_DIR = Path(_native.__file__).parents[1] / "torch_npu_sim" / "dropin"
CANN_DIR = DROPIN_DIR / "ascend-toolkit"
REPORT_DIR_VARIABLE = "NPU_SIM_REPORT_DIR"


def expose_torch_npu() -> None:
    """In this process. It goes ahead of any real torch_npu, but after the script's own folder."""
    if str(DROPIN_DIR) not in sys.path:
        sys.path.insert(1, str(DROPIN_DIR))


def append_to_path(environment: MutableMapping[str, str], folder: str) -> None:
    """Last, so that the user's own commands win."""
    path = os.get_exec_path(environment)
    if folder not in path:
        environment["PATH"] = os.pathsep.join([*path, folder])


def expose_cann(environment: MutableMapping[str, str]) -> None:
    """What CANN's set_env.sh would give, where the user has nothing of their own."""
    if not environment.get(cann.HOME_VARIABLE):
        environment[cann.HOME_VARIABLE] = str(CANN_DIR)
    append_to_path(environment, str(CANN_DIR / "bin"))
    environment["NPU_SIM_PYTHON"] = sys.executable  # For npu-smi.


def activate_in(environment: MutableMapping[str, str]) -> None:
    """In every process started with this environment."""
    expose_cann(environment)
    path = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if str(DROPIN_DIR) not in path:
        environment["PYTHONPATH"] = os.pathsep.join([str(DROPIN_DIR), *path])
