"""Our small patches. When a test of torch's unpatched behaviour fails, remove its patch."""

import pytest
import torch

from support import INF, npu, run_code
from torch_npu_sim import use_chip
from torch_npu_sim._patches import core


@pytest.mark.parametrize("saturate", [False, True])
def test_mode_query_in_torch_utils_follows_the_chip(saturate):
    with use_chip("A2", saturate=saturate):
        assert torch.utils.is_support_inf_nan() is not saturate


@pytest.mark.usefixtures("on_910a")
def test_formatter_computes_on_the_device():
    with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
        core._format_values(npu([1.5, INF], torch.bfloat16), 0)


def test_dlpack_does_not_know_the_device():
    with pytest.raises(ValueError, match="Unknown device type"):
        core._dlpack_device(npu([1]))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="fixed there")
def test_default_process_group_lacks_its_default_backend():
    code = """
        import torch.distributed as dist
        from torch_npu_sim._patches import core
        dist.distributed_c10d._new_process_group_helper = core._new_process_group
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).npu())
        """
    assert "Could not find backend type" in run_code(code, status=1).stderr


def test_backward_would_use_a_device_thread():
    code = """
        import os, threading
        torch.autograd._engine_run_backward = torch_npu_sim._patches.backward._run_backward
        x = torch.ones(1, device="npu", requires_grad=True)
        x.register_hook(lambda grad: print(threading.current_thread() is threading.main_thread()))
        with torch_npu_sim.use_chip("910A"), torch_npu_sim.trace() as t:
            (x - 1).sqrt().backward()
        print(x.grad.isfinite().item(), t.findings[0].location.line, flush=True)
        os._exit(0)  # Torch's thread may still want the GIL, and abort the exit.
        """
    assert run_code(code).stdout == "False\nTrue 8\n"
