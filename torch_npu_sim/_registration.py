"""Makes the device known to torch."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

import torch

from npu_sim_tools import _native, activation
from torch_npu_sim import _compat
from torch_npu_sim._import_order import warn_if_imported_late
from torch_npu_sim._not_simulated import MissingModuleFinder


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


def _wants_transfer() -> bool:
    value = os.environ.get("TORCH_TRANSFER_TO_NPU", "0")
    if value not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU={value!r} must be 0 or 1")
    return value == "1"


def _import_device_module() -> ModuleType:
    activation.expose_torch_npu()
    sys.meta_path.append(MissingModuleFinder)
    if "torch_npu" not in sys.modules:
        # Not by a search of sys.path, where the script's own folder comes first.
        spec = importlib.machinery.PathFinder.find_spec("torch_npu", [str(activation.DROPIN_DIR)])
        if spec is None or spec.loader is None:
            raise ImportError(f"{activation.DROPIN_DIR} is missing. Install torch_npu_sim again.")
        sys.modules["torch_npu"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["torch_npu"])
    npu = importlib.import_module("torch_npu.npu")
    # Otherwise `import torch.npu.amp` would load a second copy.
    for name in [name for name in sys.modules if name.startswith("torch_npu.npu.")]:
        sys.modules[name.replace("torch_npu", "torch", 1)] = sys.modules[name]
    return npu


@functools.cache
def register() -> None:
    """The entry point that torch calls under `npu-sim run`; importing the package calls it too."""
    _check_environment()
    _compat.warn_if_untested()
    wants_transfer = _wants_transfer()
    from torch_npu_sim import _distributed, _patches
    from torch_npu_sim.npu.versions import describe_cann_version

    activation.expose_cann(os.environ)
    vars(torch.version).setdefault("cann", describe_cann_version())
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", _import_device_module())  # type: ignore[no-untyped-call]
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _patches.patch_torch()
    _distributed.register_hccl()
    if wants_transfer:
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    if report_dir := os.environ.get(activation.REPORT_DIR_VARIABLE):
        from torch_npu_sim.tracing.recorder import record_process

        record_process(report_dir)
    warn_if_imported_late()
