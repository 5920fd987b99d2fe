"""Every patch that we make to torch. Those in cuda_to_npu wait for `transfer_to_npu`."""

from torch_npu_sim._patches import backward, core, sharded_scaler, vendor_defaults


def patch_torch() -> None:
    core.patch()
    backward.patch()
    sharded_scaler.patch()
    vendor_defaults.patch()
