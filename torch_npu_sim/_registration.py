"""Makes the device known to torch."""

import functools
import os
import sys

import torch

from npu_sim_tools import _native, activation


def _check_environment() -> None:
    installed = torch.__version__.partition("+")[0]
    if installed != _native.BUILT_FOR_TORCH:
        raise ImportError(
            f"torch_npu_sim was built for torch {_native.BUILT_FOR_TORCH}, but torch {installed} "
            "is installed. Build it again in this environment: "
            "pip install --force-reinstall --no-deps --no-cache-dir <its source>"
        )
    backend = torch._C._get_privateuse1_backend_name()
    loaded = getattr(sys.modules.get("torch_npu"), "__file__", None)
    if loaded is not None and not loaded.startswith(str(activation.DROPIN_DIR)):
        raise ImportError(
            f"The real torch_npu is already loaded, from {loaded}, and the simulator cannot share "
            "the npu device with it. Start the program with `npu-sim run`, or uninstall torch_npu."
        )
    if backend != "privateuseone":
        raise ImportError(
            f"The backend '{backend}' already holds PyTorch's one PrivateUse1 device, which the "
            "simulator needs. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if torch loads it by itself."
        )


@functools.cache
def register() -> None:
    """The entry point that torch calls under `npu-sim run`; importing the package calls it too."""
    _check_environment()
    from torch_npu_sim import _compat, _distributed, npu

    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)  # type: ignore[no-untyped-call]
    npu._expose_as("torch.npu")
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _compat.patch_torch()
    _distributed.register_hccl()
    activation.expose_torch_npu()
    if report_dir := os.environ.get(activation.REPORT_DIR_VARIABLE):
        from torch_npu_sim.tracing.recorder import record_process

        record_process(report_dir)
