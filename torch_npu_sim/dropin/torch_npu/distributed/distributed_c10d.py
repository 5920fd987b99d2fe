"""Where torch_npu defines the two functions that it also puts in torch.distributed."""

from torch_npu_sim._distributed import is_hccl_available, reinit_process_group  # noqa: F401
from torch_npu_sim._not_simulated import explain_missing_names

explain_missing_names(globals())
