"""Tells the user's source files from those of libraries."""

import linecache
import os
import sysconfig
from pathlib import Path

import torch

import npu_sim_tools
import torch_npu_sim
from npu_sim_tools.findings import Location
from torch_npu_sim import _C


def owner_of(file: str) -> _C.Owner:
    if file.startswith("<") and file not in ("<string>", "<stdin>") and "ipython" not in file:
        return _C.Owner.SIMULATOR  # Frozen or generated code, with no source to show.
    path = Path(os.path.abspath(file))
    if any(map(path.is_relative_to, [*torch_npu_sim.__path__, *npu_sim_tools.__path__])):
        return _C.Owner.SIMULATOR
    if path.is_relative_to(torch.__path__[0]):
        return _C.Owner.TORCH
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _C.Owner.LIBRARY
    if any(path.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "scripts")):
        return _C.Owner.SIMULATOR
    return _C.Owner.USER


def location_of(line: tuple[str, int] | None) -> Location | None:
    return line and Location(*line, source=linecache.getline(*line).strip())
