"""Builds the extensions with CMake, against the torch of the environment being installed into."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
SUPPORTED_TORCH = "torch>=2.13,<2.15"
SUPPORTED_SERIES = ("2.13.", "2.14.")

FIND_TORCH = """
import importlib.metadata as metadata, importlib.util, json
folder = importlib.util.find_spec("torch").submodule_search_locations[0]
print(json.dumps([folder, metadata.version("torch").partition("+")[0]]))
"""


def find_torch() -> tuple[str, str] | None:
    """Torch's folder and version: in the target environment if there, else in the build's own."""
    # pip hides the target environment from the build with these variables.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (outside, os.environ):
        probe = [sys.executable, "-c", FIND_TORCH]
        found = subprocess.run(probe, env=environment, capture_output=True, text=True, check=False)
        if found.returncode == 0:
            folder, version = json.loads(found.stdout.splitlines()[-1])
            if not version.startswith(SUPPORTED_SERIES):
                sys.exit(f"torch_npu_sim needs {SUPPORTED_TORCH}, but {folder} is torch {version}.")
            return folder, version
    return None


TORCH = find_torch()


class CMakeBuild(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit(f"torch_npu_sim builds against torch. Install '{SUPPORTED_TORCH}' first.")
        build_dir = os.environ.get("NPU_SIM_BUILD_DIR") or f"{self.build_temp}/torch-{TORCH[1]}"
        jobs = os.environ.get("MAX_JOBS") or str(min(len(os.sched_getaffinity(0)), 16))
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DTORCH_DIR={TORCH[0]}"]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # --fresh, since the tools that the last build cached may have gone with its environment.
        self.spawn(["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", build_dir, *options])
        self.spawn(["cmake", "--build", build_dir, "--parallel", jobs])
        prefix = ROOT if self.inplace else Path(self.build_lib).resolve()
        self.spawn(["cmake", "--install", build_dir, "--prefix", str(prefix)])


setup(
    ext_modules=[Extension("torch_npu_sim._C", []), Extension("npu_sim_tools._native", [])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if TORCH else [SUPPORTED_TORCH],
    # The extension works only with the torch that it was built against.
    install_requires=[f"torch=={TORCH[1]}" if TORCH else SUPPORTED_TORCH, "jinja2", "rich>=13"],
)
