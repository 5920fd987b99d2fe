"""The formats of a card's storage, and the switch for the internal ones."""

import enum

import torch

from torch_npu_sim.npu.options import set_option


class Format(enum.IntEnum):
    """The vendor's ids. No tensor can have UNDEFINED, NC1HWC0_C04, HWCN, NC or NCL."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


def get_npu_format(tensor: torch.Tensor) -> Format:
    return Format(torch.ops.npu.get_npu_format(tensor))


class _Config:
    """As in torch_npu, it can only be written, and it ignores any other name."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_internal_format":
            set_option({"ALLOW_INTERNAL_FORMAT": "enable" if value else "disable"})

    def __getattr__(self, name: str) -> object:
        raise AttributeError(
            f"'_npuConfig' object has no attribute {name!r}. As on a card, torch.npu.config can be "
            "written but not read."
        )


config = _Config()
