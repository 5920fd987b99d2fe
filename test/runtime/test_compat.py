"""Each of our patches is still needed. When one of these fails, remove its patch."""

import pytest
import torch

from support import INF, npu, run_code
from torch_npu_sim import _compat


def test_torch_has_no_mode_query():
    run_code("assert not hasattr(torch.utils, 'is_support_inf_nan')", prelude="import torch\n")


@pytest.mark.usefixtures("on_910a")
def test_formatter_computes_on_the_device():
    with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
        _compat._format_values(npu([1.5, INF], torch.bfloat16), 0)


def test_dlpack_does_not_know_the_device():
    with pytest.raises(ValueError, match="Unknown device type"):
        _compat._dlpack_device(npu([1]))


def test_default_process_group_lacks_its_default_backend():
    code = """
        import torch.distributed as dist
        dist.distributed_c10d._new_process_group_helper = torch_npu_sim._compat._new_process_group
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).npu())
        """
    if torch.__version__ < "2.14":
        assert "Could not find backend type" in run_code(code, status=1).stderr
    else:
        run_code(code)
