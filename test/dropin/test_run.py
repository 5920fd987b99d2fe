"""`npu-sim run`, and what a program written for torch_npu finds."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from npu_sim_tools.activation import DROPIN_DIR
from support import npu_sim, run, run_code, write

WRITTEN_FOR_HARDWARE = """
import importlib.metadata, importlib.util, multiprocessing, sys
assert importlib.util.find_spec("torch_npu")
{imports}

def describe():
    return torch.npu.get_device_name(), torch.npu.device_count(), torch.npu.mem_get_info()[1]

if __name__ == "__main__":
    import torch_npu.npu.amp, torch.npu.utils
    from torch_npu.npu.utils import is_support_inf_nan
    assert torch_npu.npu is torch.npu and is_support_inf_nan()
    assert importlib.metadata.version("torch_npu") == torch_npu.__version__
    assert torch.__version__.startswith(torch_npu.__version__)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(describe), sys.argv[1:], input())
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "imports", ["import torch; torch.npu", "import torch_npu, torch", "import torch_npu_sim, torch"]
)
def test_unchanged_script(imports, tmp_path):
    script = write(tmp_path / "entraîne moi.py", WRITTEN_FOR_HARDWARE.format(imports=imports))
    options = ["--soc", " a2 ", "--devices=3", "--memory", "2 GiB"]
    done = npu_sim("run", *options, script, "--soc", "a b", "-m", input="typed\n", status=3)
    assert done.stdout == f"Ascend910B3 3 {2**31} ['--soc', 'a b', '-m'] typed\n"
    assert "was imported after" not in done.stderr


def test_module_with_arguments(tmp_path):
    write(tmp_path / "tool.py", "import os, sys; print(os.environ['NPU_SIM_SOC'], sys.argv[1:])")
    done = npu_sim("run", "--soc", "104", "-m", "tool", "--devices", "--", "x", cwd=tmp_path)
    assert done.stdout == "104 ['--devices', '--', 'x']\n"


def test_signals_pass_through(tmp_path):
    script = write(tmp_path / "wait.py", "print(flush=True); input()")
    command = [sys.executable, "-m", "npu_sim_tools", "run", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "name a script"),
        (["run", "-m"], "name a script"),
        (["run", "absent.py"], "'absent.py' does not exist"),
        (["run", "--soc", "910B", "-m", "this"], "--soc='910B' is ambiguous"),
        (["run", "--soc", "A2,A3", "-m", "this"], "one chip"),
        (["run", "--devices", "0", "-m", "this"], "--devices='0' must be a whole number from 1"),
        (["check", "--memory", "2,5G", "-m", "this"], "--memory='2,5G' must be a size"),
        (["check", "--json", "absent/report.json", "-m", "this"], "cannot write the report"),
    ],
)
def test_bad_command_lines(arguments, message):
    assert message in npu_sim(*arguments, status=2).stderr


def test_nothing_changes_until_asked():
    run_code(
        """
        import importlib.util, os, shutil, npu_sim_tools.cli, npu_sim_tools.pytest_plugin
        assert not (os.environ["ASCEND_HOME_PATH"] or hasattr(torch.version, "cann"))
        assert not shutil.which("npu-smi", path=sysconfig.get_path("scripts"))
        assert os.environ["PATH"] == os.defpath
        assert not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is None
        """,
        prelude="import sysconfig, torch\n",
        env={"ASCEND_HOME_PATH": "", "PATH": os.defpath},
    )


def test_real_torch_npu_is_not_shared(tmp_path):
    write(tmp_path / "torch_npu.py", "")
    done = run_code("import torch_npu, torch_npu_sim", prelude="", cwd=tmp_path, status=1)
    assert "ImportError: The real torch_npu is already loaded" in done.stderr


def test_other_torch_gives_an_import_error():
    done = run_code("torch.__version__ = '2.6.0'; import torch_npu_sim", "import torch\n", status=1)
    built_for = torch.__version__.partition("+")[0]
    assert f"ImportError: torch_npu_sim was built for torch {built_for}," in done.stderr


def test_transfer_to_npu():
    run_code(
        """
        import io
        import torch.distributed as dist
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        device = torch.device("cuda:0")
        torch.cuda.set_device(device)
        torch.manual_seed(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4, device="cuda"), torch.nn.Linear(4, 1))
        model = torch.nn.parallel.DistributedDataParallel(model.cuda().to(device), device_ids=[0])
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.cuda.amp.GradScaler(8.0)
        x = torch.randn(2, 4, device=device, generator=torch.Generator("cuda"))
        for (batch,) in torch.utils.data.DataLoader([(x.cpu(),)], shuffle=True, pin_memory=True):
            with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
                y = model(batch.cuda(non_blocking=True) + torch.ones(4).to("cuda"))
            scaler.scale(y.float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.cuda.synchronize()
        assert (y.device.type, y.dtype, y.is_cuda) == ("npu", torch.float16, True)
        assert torch.cuda.max_memory_allocated() > 0 and dist.get_backend() == "hccl"
        torch.save(x.cpu(), buffer := io.BytesIO())
        assert torch.load(io.BytesIO(buffer.getvalue()), map_location="cuda").is_npu
        dist.destroy_process_group()
        """,
        prelude="import torch\nfrom torch_npu.contrib import transfer_to_npu\n",
        env={"PYTHONPATH": str(DROPIN_DIR)},
    )


def test_transfer_to_npu_by_variable():
    environment = {"TORCH_TRANSFER_TO_NPU": "1", "GLOO_SOCKET_IFNAME": "lo"}
    run(Path(__file__).with_name("written_for_cuda.py"), env=environment)
