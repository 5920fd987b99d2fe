"""Which versions of torch are admitted, and what a build is then called."""

import re
import shutil
import subprocess

import pytest

from support import ROOT, run, write
from torch_npu_sim import _compat

MAJOR, NEWEST = _compat.NEWEST_TESTED_SERIES


def metadata_beside(torch_version, folder, status=0):
    """Runs setup.py in an environment whose torch is an empty package of that version."""
    site = folder / "site"
    (site / "torch/include/pybind11").mkdir(parents=True)
    (site / "torch/__init__.py").touch()
    (site / "torch-0.dist-info").mkdir()
    write(site / "torch-0.dist-info/METADATA", f"Name: torch\nVersion: {torch_version}\n")
    # setup.py's probe is a `python -c`, which looks in the current folder first.
    shutil.copy(ROOT / "setup.py", site)
    return run("setup.py", "--version", cwd=site, status=status)


@pytest.mark.parametrize(
    ("torch_version", "ending"),
    [
        ("2.7.1", "+torch2.7.1"),
        ("2.10.0+cpu", "+torch2.10.0"),
        ("3.0.0.dev20300101+cu140", "+torch3.0.0.dev20300101"),
    ],
)
def test_a_builds_version_names_its_torch(torch_version, ending, tmp_path):
    assert metadata_beside(torch_version, tmp_path).stdout.endswith(f"{ending}\n")


def test_an_older_torch_is_refused(tmp_path):
    assert "needs torch 2.7.1 or later" in metadata_beside("2.7.0", tmp_path, status=1).stderr


@pytest.mark.filterwarnings("error")
def test_only_a_newer_torch_gets_a_warning(monkeypatch):
    monkeypatch.setattr(_compat, "_SERIES", (MAJOR, NEWEST))
    _compat.warn_if_untested()
    monkeypatch.setattr(_compat, "_SERIES", (MAJOR, NEWEST + 1))
    with pytest.warns(UserWarning, match=f"tested with torch up to {MAJOR}.{NEWEST},"):
        _compat.warn_if_untested()


def test_every_series_has_a_wheel():
    assert f'UNTESTED_TORCH = "{MAJOR}.{NEWEST + 1}"' in (ROOT / "setup.py").read_text()
    matrix = re.search(r"torch: \[.*\]", (ROOT / ".github/workflows/wheels.yml").read_text())[0]
    assert [int(minor) for minor in re.findall(r'"2\.(\d+)', matrix)] == [*range(7, NEWEST + 1)]


def test_workflows_and_the_docs_recipe_pass_actionlint(tmp_path):
    actionlint = shutil.which("actionlint") or pytest.skip("needs actionlint")
    page = (ROOT / "docs/development.md").read_text()
    recipe = write(tmp_path / "recipe.yml", re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    subprocess.run([actionlint, recipe, *(ROOT / ".github/workflows").iterdir()], check=True)
