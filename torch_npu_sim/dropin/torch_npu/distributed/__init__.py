"""What torch_npu adds to torch.distributed. See docs/distributed.md."""

from torch.distributed import _make_nccl_premul_sum as _make_hccl_premul_sum  # noqa: F401
from torch.distributed import is_available  # noqa: F401

from torch_npu_sim._distributed import (  # noqa: F401
    all_gather_into_tensor_uneven,
    all_to_all_vc,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
    reinit_process_group,
)
from torch_npu_sim._not_simulated import explain_missing_names

from .._C._distributed_c10d import _is_support_hccl_comm_name  # noqa: F401
from . import distributed_c10d  # noqa: F401

explain_missing_names(globals())
