"""CANN's folder and version, and `npu-smi`."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch_npu

from npu_sim_tools import activation, smi
from support import npu_sim, run_code, write

VERSION = "9.1.0"


@pytest.fixture
def ask(capsys, monkeypatch):
    def ask(query, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        smi.main(query.split())
        notice, _, answer = capsys.readouterr().out.partition("\n\n")
        assert "simulated" in notice
        return answer

    return ask


def fields(answer):
    return re.findall(r"\t(.*?) +: (.*)", answer)


def test_every_way_to_ask_gives_one_version():
    for machine in ("x86_64", "aarch64"):
        file = Path(os.environ["ASCEND_HOME_PATH"], f"{machine}-linux/ascend_toolkit_install.info")
        lines = file.read_text().splitlines()
        assert [line for line in lines if "version" in line] == [f"version={VERSION}"]
    assert torch.version.cann == torch_npu.utils.collect_env.get_cann_version() == VERSION
    assert torch_npu.utils.get_cann_version() == VERSION
    parts = [torch.npu.utils.get_cann_version(module=name) for name in ("OPP", "DRIVER", "CAN")]
    assert parts == [VERSION, "0.0.0", ""]


def test_users_own_toolkit_gives_the_version(tmp_path):
    (tmp_path / "aarch64-linux").mkdir()
    write(
        tmp_path / "aarch64-linux/ascend_toolkit_install.info", "innerversion=V1\nversion=8.2.RC1"
    )
    source = "import os; print(os.environ['ASCEND_HOME_PATH'], torch.version.cann)"
    done = run_code(source, env={"ASCEND_HOME_PATH": str(tmp_path)})
    assert done.stdout == f"{tmp_path} 8.2.RC1\n"


def test_folder_without_a_version_file(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "absent"))
    assert torch_npu.utils.get_cann_version() == ""
    assert torch_npu.utils.collect_env.get_cann_version() == "not known"


def test_users_own_values_win_under_npu_sim(tmp_path):
    write(tmp_path / "npu-smi", "#!/bin/sh\necho own $ASCEND_HOME_PATH").chmod(0o755)
    own = {"PATH": f"{os.defpath}:{tmp_path}", "ASCEND_HOME_PATH": "/opt/cann"}
    assert npu_sim("run", "npu-smi", env=own).stdout == "own /opt/cann\n"


def test_exposing_twice_adds_nothing():
    environment = {"PATH": "/bin::/usr/bin", "ASCEND_HOME_PATH": ""}
    for _ in range(2):
        activation.expose_cann(environment)
        assert environment["PATH"] == f"/bin::/usr/bin:{activation.CANN_DIR}/bin"
        assert environment["ASCEND_HOME_PATH"] == str(activation.CANN_DIR)


def test_shell_finds_the_machine(tmp_path):
    write(tmp_path / "argparse.py", "raise ImportError")
    source = 'cd "$0" && test -d "$ASCEND_HOME_PATH" && npu-smi info'
    options = ["--soc=A2", "--devices=2", "--memory=2G"]
    clean = {"PATH": os.defpath, "ASCEND_HOME_PATH": "", "NPU_SIM_PYTHON": ""}
    assert npu_sim("run", *options, "sh", "-c", source, tmp_path, env=clean).stdout == (
        "These cards are simulated by torch_npu_sim.\n\n"
        "| NPU | Name        | Capacity (MiB) |\n"
        "| --- | ----------- | -------------- |\n"
        "| 0   | Ascend910B3 | 2048           |\n"
        "| 1   | Ascend910B3 | 2048           |\n"
    )


def test_importing_the_simulator_puts_npu_smi_on_the_path():
    output = subprocess.check_output(["npu-smi", "info"], text=True)
    assert "| 0   | Ascend950 | 131072 " in output


@pytest.mark.parametrize(
    ("devices", "visible", "count"),
    [("", "", 1), ("3", "1", 3), ("", "2,5", 6), ("", "0,x,-1,99", 1)],
)
def test_listing_has_every_card_of_the_machine(devices, visible, count, ask):
    found = fields(ask("info -l", NPU_SIM_DEVICES=devices, ASCEND_RT_VISIBLE_DEVICES=visible))
    assert found[0] == ("Total Count", str(count))
    assert [int(value) for name, value in found if name == "NPU ID"] == [*range(count)]


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        ("A2", {"Chip Type": "Ascend", "Chip Name": "910B3"}),
        ("Ascend910_9391", {"Chip Name": "Ascend910", "NPU Name": "9391"}),
    ],
)
def test_board_has_a_name_and_no_address(chip, name, ask):
    found = dict(fields(ask("info -t board -i 1 -c 0", NPU_SIM_SOC=chip, NPU_SIM_DEVICES="2")))
    assert found == {"NPU ID": "1", **name, "Software Version": "0.0.0"}


@pytest.mark.parametrize(
    ("query", "settings", "message"),
    [
        ("info -m", {}, "not simulated"),
        ("info -t topo", {}, "not simulated"),
        ("info -t temp -i 0", {}, "not simulated"),
        ("info -t usages -i 0", {}, "not simulated"),
        ("info -t board", {}, "not simulated"),
        ("set -t reset -i 0", {}, "not simulated"),
        ("info -t board -i 1", {}, "there is no card 1"),
        ("info", {"NPU_SIM_DEVICES": "many"}, "NPU_SIM_DEVICES='many' must be"),
        ("info", {"NPU_SIM_MEMORY": "2,5G"}, "NPU_SIM_MEMORY='2,5G' must be"),
    ],
)
def test_other_queries_fail_with_nothing_to_parse(query, settings, message, ask, capsys):
    with pytest.raises(SystemExit, match=message):
        ask(query, **settings)
    assert capsys.readouterr().out == ""
