"""`npu-sim run` and `check` with commands that are not Python scripts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from npu_sim_tools.activation import DROPIN_DIR
from support import npu_sim, write

SHOW_ARGUMENTS = 'printf "[%s]" "$@"'


def executable(path, text):
    write(path, text).chmod(0o755)
    return path


@pytest.fixture
def bare_python(tmp_path):
    """Of an environment with nothing in it."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


def packages_of(python):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": python.parents[1]}))


@pytest.mark.parametrize(("verb", "status"), [("run", 7), ("check", 2)])
def test_arguments_streams_and_status_pass_through(verb, status, tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"extra")
    os.close(writer)
    source = f"#!/bin/sh\n{SHOW_ARGUMENTS}; cat - /dev/fd/{reader}; echo $NPU_SIM_SOC >&2; exit 7"
    executable(tmp_path / "my train.sh", source)
    words = ["./my train.sh", "--soc", "-m", "--", "", "$(touch x); *", "-h"]
    with open(reader):
        options = {"input": "typed ", "pass_fds": [reader], "cwd": tmp_path, "status": status}
        done = npu_sim(verb, "--soc=A2", *words, **options)
    assert done.stdout.startswith("[--soc][-m][--][][$(touch x); *][-h]typed extra")
    assert "A2" in done.stderr.splitlines()
    assert ("exited with status 7" in done.stdout) == (verb == "check")


@pytest.mark.parametrize("name", ["TERM", "PIPE", "XFSZ"])
def test_command_dies_of_a_signal_as_it_would_alone(name):
    source = f"ulimit -c 0; kill -{name} $$; echo survived"
    assert not npu_sim("run", "sh", "-c", source, status=-getattr(signal, f"SIG{name}")).stdout


def test_check_ends_what_a_shell_leaves_behind():
    source = "sleep 1000 & echo; wait"
    command = [sys.executable, "-m", "npu_sim_tools", "check", "sh", "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.terminate()
        # The output ends only once `sleep` has gone.
        assert "the program was interrupted" in process.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("typed", "file", "source", "mode"),
    [
        ("train.sh", "train.sh", f"#!/bin/sh\n{SHOW_ARGUMENTS}", 0o755),
        ("./plain.sh", "plain.sh", SHOW_ARGUMENTS, 0o755),
        ("tool", "bin/tool", f"#!/bin/sh\n{SHOW_ARGUMENTS}", 0o755),
        ("./a.py", "a.py", "#!/absent/python\nprint(end='[x]')", 0o755),
        ("train", "train", "#!/absent/python\nprint(end='[x]')", 0o644),
        ("app", "app/__main__.py", "print(end='[x]')", 0o644),
    ],
)
def test_what_the_first_word_names(typed, file, source, mode, tmp_path):
    for folder in ("bin", "app", "tool"):
        (tmp_path / folder).mkdir()
    write(tmp_path / file, source).chmod(mode)
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    assert npu_sim("run", typed, "x", cwd=tmp_path, env={"PATH": path}).stdout == "[x]"


def test_script_from_a_pipe():
    assert npu_sim("run", "/dev/stdin", input="print(1)").stdout == "1\n"


@pytest.mark.parametrize(
    ("verb", "typed", "message"),
    [
        ("run", "no-such-tool", "the command 'no-such-tool' was not found on PATH\n"),
        ("check", "folder", "the command 'folder' was not found on PATH\n"),
        ("run", "sh -c true", "Give its arguments as separate words"),
        ("run", "./absent.sh", "'./absent.sh' does not exist"),
        ("run", "./folder", "is a folder with no __main__.py"),
        ("run", "text.sh", "'./text.sh' is not executable"),
        ("run", "./dos.sh", r"its first line, '#!/bin/sh\r', does not exist"),
        ("check", "./dos.sh", r"its first line, '#!/bin/sh\r', does not exist"),
    ],
)
def test_command_that_cannot_run(verb, typed, message, tmp_path):
    (tmp_path / "folder").mkdir()
    write(tmp_path / "text.sh", "true")
    executable(tmp_path / "dos.sh", "#!/bin/sh\r\ntrue\r\n")
    assert message in npu_sim(verb, typed, cwd=tmp_path, status=2).stderr


def test_launcher_under_a_shell_is_checked_though_its_environment_is_not_activated(tmp_path):
    write(tmp_path / "train.py", "import torch\ntorch.tensor(12.0).half().npu().exp()")
    launch = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    options = {"cwd": tmp_path, "env": {"PATH": str(tmp_path)}, "status": 1}
    npu_sim("check", "--json=report", "sh", "-c", launch, **options)
    report = json.loads((tmp_path / "report").read_text())
    assert report["program"] == ["sh", "-c", launch]
    assert [(f["op"], f["count"]) for f in report["runs"][0]["findings"]] == [("exp", 2)]


@pytest.mark.parametrize("module", ["torch", "torch_npu", "torch_npu_sim"])
def test_python_without_the_simulator_says_so(module, bare_python):
    command = ["sh", "-c", f'"$0" -c "import {module}"', bare_python]
    last_line = npu_sim("run", *command, status=1).stderr.splitlines()[-1]
    assert f"This Python, {bare_python}, lacks the simulator" in last_line
    assert sys.executable in last_line


def test_python_without_the_simulator_may_do_other_work(bare_python):
    source = "import importlib.util; print(importlib.util.find_spec('torch'))"
    done = npu_sim("run", bare_python, "-c", source)
    assert (done.stdout, done.stderr) == ("None\n", "")


def test_python_with_another_simulator_gets_its_own_torch_npu(bare_python):
    package = packages_of(bare_python) / "torch_npu_sim"
    (package / "dropin/torch_npu.dist-info").mkdir(parents=True)
    write(package / "__init__.py", "")
    write(package / "dropin/torch_npu.py", "print('own')")
    assert npu_sim("run", bare_python, "-c", "import torch_npu").stdout == "own\n"


def test_users_sitecustomize_still_runs_once(tmp_path):
    for folder in ("copy", "own"):
        (tmp_path / folder).mkdir()
    shutil.copy(DROPIN_DIR / "sitecustomize.py", tmp_path / "copy")
    write(tmp_path / "own/sitecustomize.py", "NAME = 'own'; print('ran')")
    command = [sys.executable, "-c", "import sitecustomize; print(sitecustomize.NAME)"]
    path = f"PYTHONPATH={DROPIN_DIR}:{tmp_path}/copy:{tmp_path}/own"
    assert npu_sim("run", "env", path, *command).stdout == "ran\nown\n"
