"""The cards and their properties."""

import dataclasses
import os
import re
import uuid
import warnings
from collections.abc import Callable
from types import TracebackType

import torch
from torch.accelerator import synchronize as _synchronize  # Programs may alias this name to ours.

from torch_npu_sim import _C

Device = torch.device | str | int | None

_MIB = 2**20


def card_index(device: Device) -> int:
    """The card that `device` names, or the current one. It need not exist."""
    if isinstance(device, int):
        return device
    if isinstance(device, _DeviceContext):
        return device.idx
    parsed = torch.device("npu" if device is None else device)
    if parsed.type != "npu":
        raise ValueError(f"Expected a npu device, but got: {device}")
    return current_device() if parsed.index is None else parsed.index


def init() -> None:
    """Reads the settings, as the first use of the device otherwise does."""
    _C.init()


def _lazy_call(callback: Callable[[], object]) -> None:
    """torch_npu delays the call until the device is ready. Ours always is."""
    callback()


def is_initialized() -> bool:
    return _C.is_initialized()


def device_count() -> int:
    return _C.card_count()


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return _C.current_card()


def set_device(device: Device) -> None:
    if (card := card_index(device)) >= 0:
        _C.exchange_card(card)


def synchronize(device: Device = None) -> None:
    _synchronize(card_index(device))


class device:
    """Makes a card current inside a `with` block. None or a negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = -1 if device is None else card_index(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx = _C.exchange_card(self.idx)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        set_device(self.prev_idx)


_DeviceContext = device


class device_of(device):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.device if tensor.device.type == "npu" else None)


@dataclasses.dataclass(frozen=True, repr=False)
class _NPUDeviceProperties:
    """Core counts and the cache size are None where no source gives them."""

    name: str
    total_memory: int
    cube_core_num: int | None
    vector_core_num: int | None
    L2_cache_size: int | None
    uuid: uuid.UUID

    # CUDA's fields, which torch_npu leaves empty.
    major = minor = is_multi_gpu_board = is_integrated = gcnArchName = None
    max_threads_per_multi_processor = warp_size = regs_per_multiprocessor = None

    @property
    def multi_processor_count(self) -> int | None:
        return self.vector_core_num or self.cube_core_num

    def __repr__(self) -> str:
        cache = self.L2_cache_size and f"{self.L2_cache_size // _MIB}MB"
        return (
            f"_NPUDeviceProperties(name='{self.name}', total_memory={self.total_memory // _MIB}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, "
            f"uuid={self.uuid}, L2_cache_size={cache})"
        )


def existing_card(device: Device) -> int:
    if not 0 <= (card := card_index(device)) < device_count():
        raise AssertionError(
            f"Invalid device id {card}: the valid cards are {list(range(device_count()))}. "
            "NPU_SIM_DEVICES sets their number."
        )
    return card


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return existing_card(device_id) != existing_card(peer_device_id)


def get_device_properties(device_name: Device = None) -> _NPUDeviceProperties:
    rules, card = _C.rules(), existing_card(device_name)
    chip = rules.chip
    return _NPUDeviceProperties(
        name=chip.name,
        total_memory=rules.capacity,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        L2_cache_size=chip.l2_mib and chip.l2_mib * _MIB,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"torch_npu_sim/{chip.name}/{card}"),
    )


def get_device_name(device_name: Device = None) -> str:
    return get_device_properties(device_name).name


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    """None, as in torch_npu, unless TORCH_NPU_DEVICE_CAPABILITY gives one."""
    text = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")
    version = re.fullmatch(r"(\d+)\.(\d+)", text)
    warnings.warn(
        f"get_device_capability can't parse TORCH_NPU_DEVICE_CAPABILITY={text!r}, so it gives None."
        if text and not version
        else "The return value of get_device_capability is only for compatibility with PyTorch. "
        "It is None unless TORCH_NPU_DEVICE_CAPABILITY gives one, such as 8.0.",
        stacklevel=2,
    )
    return (int(version[1]), int(version[2])) if version else None


def get_soc_version() -> int:
    return _C.rules().chip.soc_version


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return _C.rules().chip.family.bf16
