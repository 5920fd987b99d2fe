"""`pytest --npu-soc` and `--npu-check`, on a library's suite."""

import pytest

from support import run, write

SUITE = """
import os, unittest
import pytest, torch

def overflow():
    return torch.tensor(12.0).half().npu().exp().item()

@pytest.mark.parametrize("round", range(2))
def test_mode(npu_soc, round):
    assert npu_soc == torch.npu.get_device_name() and os.environ["NPU_SIM_SOC"] in npu_soc
    assert not torch.npu.utils.npu_check_overflow(0.0)
    assert overflow() == {"Ascend910A": 65504, "Ascend950": float("inf")}[npu_soc]

@pytest.mark.npu_soc("A5", "Ascend910B1")
def test_bf16():
    assert torch.npu.is_bf16_supported()

class Classic(unittest.TestCase):
    def test_saturates(self):
        self.assertEqual(overflow(), 65504)
"""


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "conftest.py", "import torch_npu")
    write(tmp_path / "test_library.py", SUITE)
    return tmp_path


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_each_test_runs_on_each_chip(project, workers):
    options = ["--npu-soc", "910A, Ascend950", "--strict-markers", "-rA", *workers]
    output = run("-m", "pytest", *options, cwd=project, status=1).stdout
    assert "1 failed, 6 passed, 1 skipped" in output
    assert "PASSED test_library.py::test_bf16[Ascend950]" in output
    assert "FAILED test_library.py::Classic::test_saturates[Ascend950]" in output


def test_check_fails_tests_with_findings(project):
    output = run(
        "-m", "pytest", "--npu-soc=950", "--npu-check", "-k", "not Classic", cwd=project, status=1
    ).stdout
    assert "2 failed, 1 passed" in output
    assert "test_library.py:5: overflow: exp made Inf or NaN" in output


def test_unknown_chip(project):
    error = run("-m", "pytest", "--npu-soc=V100", cwd=project, status=4).stderr
    assert "--npu-soc='V100' must be one of" in error


def test_plain_pytest_is_untouched(tmp_path):
    write(
        tmp_path / "test_plain.py",
        """
        import importlib.util, sys
        def test_plain():
            assert "torch" not in sys.modules and importlib.util.find_spec("torch_npu") is None
        """,
    )
    assert "1 passed" in run("-m", "pytest", cwd=tmp_path).stdout
