"""Makes `torch_npu` visible, which nothing does until it is asked to.

The drop-in folder holds a `torch_npu` package and its distribution metadata, with the entry point
that has `import torch` register the device.
"""

import os
import sys
from collections.abc import MutableMapping
from pathlib import Path

from npu_sim_tools import _native

# Beside the compiled modules, since the build writes the metadata.
DROPIN_DIR = Path(_native.__file__).parents[1] / "torch_npu_sim" / "dropin"
REPORT_DIR_VARIABLE = "NPU_SIM_REPORT_DIR"


def expose_torch_npu() -> None:
    """In this process. It goes ahead of any real torch_npu, but after the script's own folder."""
    if str(DROPIN_DIR) not in sys.path:
        sys.path.insert(1, str(DROPIN_DIR))


def activate_in(environment: MutableMapping[str, str]) -> None:
    """In every Python process started with this environment."""
    path = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if str(DROPIN_DIR) not in path:
        environment["PYTHONPATH"] = os.pathsep.join([str(DROPIN_DIR), *path])
