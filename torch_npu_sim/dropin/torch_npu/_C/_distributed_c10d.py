"""The class of the hccl backend."""

from torch_npu_sim._C import ProcessGroupHCCL  # noqa: F401
from torch_npu_sim._not_simulated import explain_missing_names


def _is_support_hccl_comm_name() -> bool:
    return True


explain_missing_names(globals())
