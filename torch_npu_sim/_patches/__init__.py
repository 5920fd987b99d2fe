"""Every patch that we make to torch. Those in cuda_to_npu wait for `transfer_to_npu`."""

from torch_npu_sim._patches import (
    backward,
    compiler,
    core,
    distributed,
    fake_strides,
    flex_attention,
    sharded_scaler,
    vendor_defaults,
)


def patch_torch() -> None:
    core.patch()
    compiler.patch()
    flex_attention.patch()
    backward.patch()
    distributed.patch()
    fake_strides.patch()
    sharded_scaler.patch()
    vendor_defaults.patch()
