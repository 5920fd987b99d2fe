"""Runs as each Python starts under `npu-sim`, since it may not be the one that `npu-sim` is in.

That Python may be old, or lack the simulator, so this file uses only plain standard library.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)


class _MissingSimulatorFinder:
    """Goes last on sys.meta_path. A launcher that never imports torch is left alone."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # A probe with importlib.util.find_spec expects None.
        needed = name in ("torch", "torch_npu_sim")
        if needed and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            other = os.environ.get("NPU_SIM_PYTHON", "the Python that npu-sim is installed in")
            raise ModuleNotFoundError(
                f"No module named {name!r}. This Python, {sys.executable}, lacks the simulator. "
                f"Install torch_npu_sim in it, or run the program with {other}.",
                name=name,
            )


def _find_simulator() -> None:
    spec = importlib.util.find_spec("torch_npu_sim")
    if spec is None or spec.origin is None:
        sys.meta_path.append(_MissingSimulatorFinder)
        return
    # Another environment's simulator works only with its own torch_npu.
    own = os.path.join(os.path.dirname(spec.origin), "dropin")
    if own not in sys.path and os.path.isdir(os.path.join(own, "torch_npu.dist-info")):
        sys.path.insert(sys.path.index(_HERE), own)


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first on its path. A second copy of ours goes on from its own place."""
    rest = sys.path[sys.path.index(_HERE) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _find_simulator()
    _run_hidden_sitecustomize()
