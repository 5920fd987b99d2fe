"""Every snippet and command in the README and docs runs, and every listed name exists."""

import doctest
import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from npu_sim_tools.chips import capability_table
from npu_sim_tools.ops import npu_op_table
from support import ROOT, run, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(fenced.findall(page.read_text()))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_snippets(code, tmp_path):
    script = write(tmp_path / "test_snippet.py", code)
    if "import pytest" in code:
        done = run("-m", "pytest", "--npu-soc", "Ascend910A,Ascend950", cwd=tmp_path)
        assert "1 passed, 1 skipped" in done.stdout
    else:
        assert "assert " in code
        run(script)


@pytest.mark.parametrize("session", blocks("console"))
def test_console_sessions(session, tmp_path):
    command, _, expected = session.removeprefix("$ ").partition("\n")
    program, *arguments = shlex.split(command)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, done.stdout, options), done


@pytest.mark.parametrize("commands", blocks("sh"))
def test_shell_commands_are_those_that_other_tests_run(commands):
    run_elsewhere = {
        "scripts/example",  # test_packaging.py
        "pip install .",  # test_packaging.py
        "scripts/test",  # .ci/run
        "pytest --npu-soc Ascend910A,Ascend950",  # test_python_snippets
    }
    assert {line.partition("#")[0].strip() for line in commands.splitlines()} <= run_elsewhere


def test_links_and_paths_exist():
    for page in PAGES:
        text = page.read_text()
        for target, anchor in re.findall(r"\]\(([^)#]+)(?:#([^)]+))?\)", text):
            assert (page.parent / target).exists(), target
            if anchor:
                assert f"# {anchor}\n".replace("-", " ") in (
                    (page.parent / target).read_text().lower().replace("-", " ")
                )
        for path in re.findall(r"`((?:csrc|test|scripts|benchmarks)/[\w/.-]+)", text):
            assert (ROOT / path).exists(), path


def test_chip_table_is_current():
    assert capability_table() in (ROOT / "docs/chips.md").read_text()


def test_listed_names_exist():
    text = (ROOT / "docs/drop_in.md").read_text()
    table = re.search(r"\| In `torch.npu`.*?\n(.*?)\n\n", text, re.DOTALL)[1]
    for name in re.findall(r"`([\w.]+)`", table):
        functools.reduce(getattr, name.split("."), torch.npu)


def test_op_table_is_current_and_lists_the_ops_that_exist():
    assert npu_op_table() in (ROOT / "docs/fused_ops.md").read_text()
    listed = set(re.findall(r"^\| `(\w+)`", npu_op_table(), re.MULTILINE))
    defined = re.findall(
        r"^(?:npu|atb)::(\w+)", "\n".join(torch._C._dispatch_get_all_op_names()), re.MULTILINE
    )
    assert {name.removesuffix("_") for name in defined} == {
        name.removesuffix("_") for name in listed
    }
    assert torch_npu.npu_rms_norm is torch.ops.npu.npu_rms_norm
