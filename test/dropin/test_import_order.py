"""The warning about libraries that looked for an NPU before the simulator was imported."""

import importlib
import sys
import warnings

import pytest

from support import run_code, write
from torch_npu_sim._import_order import warn_if_imported_late

CACHED = """
import functools
found = False
@functools.lru_cache
def is_npu_available(check_device=False):
    return found
"""
IMPORTS_US = "from torch_npu_sim._import_order import warn_if_imported_late as register\n"


@pytest.mark.parametrize(
    ("source", "warns"),
    [
        ("_torch_npu_available = False", True),
        ("HAS_NPU = False", True),
        (CACHED + "is_npu_available(); found = True", True),
        (CACHED + "found = True", False),
        (CACHED + "is_npu_available(check_device=True); found = True", False),
        ("IS_NPU_AVAILABLE = True; use_npu = has_input = False", False),
        (IMPORTS_US + "HAS_NPU = False; register(); HAS_NPU = True", False),
    ],
)
def test_only_a_remembered_no_gives_a_warning(source, warns, tmp_path, monkeypatch):
    write(tmp_path / "some_library.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        importlib.import_module("some_library")
        warn_if_imported_late()
    del sys.modules["some_library"]
    assert ["after some_library," in str(each.message) for each in caught] == [True] * warns


def test_trainer_imported_first():
    pytest.importorskip("transformers")
    done = run_code("import torch_npu_sim", prelude="from transformers import Trainer\n")
    (warning,) = (line for line in done.stderr.splitlines() if "imported after" in line)
    assert warning.startswith("<string>:2: UserWarning")
    assert all(word in warning for word in ("transformers", "import torch_npu_sim", "npu-sim run"))
