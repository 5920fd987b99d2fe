"""Each way to install, from the committed tree into a fresh environment."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support import ROOT

pytestmark = pytest.mark.slow

TORCH = importlib.metadata.version("torch")
RELEASE = TORCH.partition("+")[0]
ENVIRONMENT = {name: value for name, value in os.environ.items() if "NPU_SIM" not in name}


def paths_of(name, extras=()):
    """The top-level paths of an installed package, and of all that it needs."""
    package = importlib.metadata.distribution(name)
    tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
    yield from (Path(package.locate_file(top)) for top in tops)
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield from paths_of(needed.name, needed.extras)


def environment_with_torch(folder):
    """It links to our own torch, as installing one takes minutes and several GB."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for path in set(paths_of("torch")):
        if not (site / path.name).exists():
            (site / path.name).symlink_to(path)
    return folder / "bin/python"


@pytest.mark.parametrize(
    ("installer", "source"),
    [("", "sdist"), ("pip", "git"), ("pip", "wheel"), ("pip", "folder"), ("uv", "git")],
)
def test_install_and_run_outside_the_checkout(installer, source, tmp_path):
    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=ENVIRONMENT, text=True)

    python = environment_with_torch(tmp_path / "my venv")
    pip = [python, "-m", "pip"]
    if installer:  # Or else the pip that comes with Python.
        call(*pip, "install", "--upgrade", installer)
    call("git", "clone", ROOT, "clone")
    target = f"git+file://{tmp_path}/clone"
    if source == "sdist":
        call(*pip, "install", "build")
        call(python, "-m", "build", "--sdist", "--outdir", ".", "clone")
        (target,) = tmp_path.glob("*.tar.gz")
    elif source == "folder":
        target = "./clone"
    elif source == "wheel":
        call(*pip, "wheel", "--no-deps", "./clone")
        (target,) = tmp_path.glob(f"torch_npu_sim-*+torch{RELEASE}-*.whl")
    if installer == "uv":
        call(*pip, "install", "setuptools>=77", "cmake", "ninja")
        call(python, "-m", "uv", "pip", "install", "--no-build-isolation", "--no-cache", target)
    else:
        call(*pip, "install", "--no-cache-dir", target)

    assert f"Version: {TORCH}\n" in call(*pip, "show", "torch")
    assert "65504" in call(python, ROOT / "examples/three_chips.py")
    example = ROOT / "examples/silent_overflow.py"
    assert "True" in call(python.with_name("npu-sim"), "run", "--soc", "910A", example)
    assert "910B3" in call(python.with_name("npu-sim"), "run", "--soc", "A2", "npu-smi", "info")


def test_example_script_on_a_fresh_clone(tmp_path):
    subprocess.run(["git", "clone", ROOT, tmp_path], check=True)
    environment_with_torch(tmp_path / ".venv")
    output = subprocess.check_output(tmp_path / "scripts/example", env=ENVIRONMENT, text=True)
    assert output.splitlines()[-1].startswith("Ascend950")
