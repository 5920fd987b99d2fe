"""Builds the extensions with CMake, against the torch of the environment being installed into."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
VERSION = "0.1.0"
OLDEST_TORCH = "2.7.1"
UNTESTED_TORCH = "2.17"
TESTED_TORCH = f"torch>={OLDEST_TORCH},<{UNTESTED_TORCH}"
# By the version of pybind11's internals, which two modules must share to exchange objects.
PYBIND11_RELEASES = {4: "2.13", 5: "2.13", 11: "3.0", 12: "3.1"}

FIND_TORCH = """
import importlib.metadata as metadata, importlib.util, json
folder = importlib.util.find_spec("torch").submodule_search_locations[0]
print(json.dumps([folder, metadata.version("torch").partition("+")[0]]))
"""


def release_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def find_torch() -> tuple[str, str] | None:
    """Torch's folder and version: in the target environment if there, else in the build's own."""
    # pip hides the target environment from the build with these variables.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (outside, os.environ):
        probe = [sys.executable, "-c", FIND_TORCH]
        found = subprocess.run(probe, env=environment, capture_output=True, text=True, check=False)
        if found.returncode == 0:
            folder, version = json.loads(found.stdout.splitlines()[-1])
            if release_of(version) < release_of(OLDEST_TORCH):
                sys.exit(
                    f"torch_npu_sim needs torch {OLDEST_TORCH} or later, but {folder} is {version}."
                )
            return folder, version
    return None


TORCH = find_torch()


def build_requirements() -> list[str]:
    if TORCH is None:
        return [TESTED_TORCH]
    folder = Path(TORCH[0])
    if (folder / "include/pybind11").exists():
        return []
    # Conda's torch does not bring its own pybind11, and its older builds accept any.
    library = (folder / "lib/libtorch_python.so").read_bytes()
    internals = re.search(rb"__pybind11_internals_v(\d+)", library)
    release = internals and PYBIND11_RELEASES.get(int(internals[1]))
    return [f"pybind11=={release}.*"] if release else []


def package_version() -> str:
    """A wheel's version names its torch. An sdist fits any, and pip holds it to its own version."""
    if TORCH is None or "sdist" in sys.argv or (ROOT / "PKG-INFO").exists():
        return VERSION
    return f"{VERSION}+torch{TORCH[1]}"


class CMakeBuild(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit(f"torch_npu_sim builds against torch. Install '{TESTED_TORCH}' first.")
        if release_of(TORCH[1]) >= release_of(UNTESTED_TORCH):
            self.warn(f"torch {TORCH[1]} is untested. If the build fails, use '{TESTED_TORCH}'.")
        build_dir = os.environ.get("NPU_SIM_BUILD_DIR") or f"{self.build_temp}/torch-{TORCH[1]}"
        jobs = os.environ.get("MAX_JOBS") or str(min(len(os.sched_getaffinity(0)), 16))
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DTORCH_DIR={TORCH[0]}"]
        if pybind11 := importlib.util.find_spec("pybind11"):
            options.append(f"-DPYBIND11_HEADERS={pybind11.submodule_search_locations[0]}/include")
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # The tools that the last build cached may have gone with its environment. CMake's --fresh
        # would also delete the objects.
        Path(build_dir, "CMakeCache.txt").unlink(missing_ok=True)
        self.spawn(["cmake", "-G", "Ninja", "-S", str(ROOT), "-B", build_dir, *options])
        self.spawn(["cmake", "--build", build_dir, "--parallel", jobs])
        prefix = ROOT if self.inplace else Path(self.build_lib).resolve()
        self.spawn(["cmake", "--install", build_dir, "--prefix", str(prefix)])


setup(
    version=package_version(),
    ext_modules=[Extension("torch_npu_sim._C", []), Extension("npu_sim_tools._native", [])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=build_requirements(),
    # The extension works only with the torch that it was built against.
    install_requires=[f"torch=={TORCH[1]}" if TORCH else TESTED_TORCH, "jinja2", "rich>=13"],
)
