"""Where torch_npu puts the ops of `torch.ops.npu` and `torch.ops.atb`."""

from typing import Any

import torch
from torch._ops import OpOverloadPacket, _OpNamespace

from torch_npu_sim._not_simulated import missing_attribute


def module_of_atb_op(name: str) -> str:
    """ATB's older ops are at the top of torch_npu, and its newer ones in a module of their own."""
    newer = ("_npu_multi_head", "_npu_paged_attention_v2", "_npu_flash_attention_v2")
    is_newer = name.startswith(("npu_", "_npu_flash_attention_prefix", *newer))
    return "torch_npu.atb" if is_newer else "torch_npu"


def exported_op(module: str, name: str) -> object:
    """The op that `module`, which is torch_npu or torch_npu.atb, has under `name`."""
    for namespace, home in ((torch.ops.npu, "torch_npu"), (torch.ops.atb, module_of_atb_op(name))):
        if home == module and isinstance(op := getattr(namespace, name, None), OpOverloadPacket):
            return op
    raise missing_attribute(module, name)


class _VendorNamespace(_OpNamespace):
    def __getattr__(self, op_name: str) -> Any:
        try:
            return super().__getattr__(op_name)
        except AttributeError:
            raise missing_attribute(f"torch.ops.{self.name}", op_name) from None


def explain_missing_ops() -> None:
    torch.ops.npu.__class__ = torch.ops.atb.__class__ = _VendorNamespace
