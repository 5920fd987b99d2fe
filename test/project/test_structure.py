"""Rules of the tree that no compiler checks."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import npu_sim_tools
import torch_npu_sim
from support import ROOT

LAYERS = [
    "compat", "chip", "simd", "kernels", "runtime", "host", "op", "rules", "launch", "graph",
    "aten", "npu", "trace", "distributed", "python",
]  # fmt: skip
SOURCES = sorted(path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp"))


def test_includes_go_one_way():
    for path in SOURCES:
        layer = path.relative_to(ROOT / "csrc").parts[0]
        text = path.read_text()
        for included in re.findall(r'#include "(\w+)/', text):
            assert LAYERS.index(included) <= LAYERS.index(layer), path
        if layer in ("chip", "simd"):
            assert not re.search("#include <(ATen|c10|torch)/", text), path
        if layer != "python":
            assert not re.search("#include <(pybind11/|Python.h)", text), path


def test_packages_ship_their_types():
    for package, stub in ((torch_npu_sim, "_C.pyi"), (npu_sim_tools, "_native.pyi")):
        assert {"py.typed", stub} <= {path.name for path in Path(package.__file__).parent.iterdir()}


@pytest.mark.slow
def test_simd_sources_compile_for_aarch64():
    compiler = shutil.which("aarch64-linux-gnu-g++") or pytest.skip("needs the cross compiler")
    options = ["-std=c++20", "-O2", "-Icsrc", "-DNPU_SIM_TARGET=baseline", "-c", "-o/dev/null"]
    for source in (ROOT / "csrc/simd").rglob("*.cpp"):
        subprocess.run([compiler, *options, source], cwd=ROOT, check=True)
