"""`torch_npu` as a tree of modules, and the direction of imports between our two packages."""

import ast
import importlib
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch_npu

from npu_sim_tools.activation import DROPIN_DIR
from support import ROOT
from torch_npu_sim.npu import ops

# Importing this one would redirect CUDA for the rest of the suite.
TRANSFER = "torch_npu.contrib.transfer_to_npu"
MODULES = [module.name for module in pkgutil.walk_packages(torch_npu.__path__, "torch_npu.")]


def test_modules_are_real_files():
    assert {"torch_npu.npu", "torch_npu.npu.amp", "torch_npu.npu.utils", TRANSFER} <= {*MODULES}
    for name in MODULES:
        spec = importlib.util.find_spec(name)
        assert spec.name == name
        assert Path(spec.origin).is_relative_to(DROPIN_DIR.joinpath(*name.split(".")[:-1]))


def test_torch_npu_is_the_same_tree():
    for name in MODULES:
        if name.startswith("torch_npu.npu"):
            alias = name.replace("torch_npu", "torch")
            assert importlib.import_module(alias) is importlib.import_module(name)
    assert torch_npu.npu is torch.npu


@pytest.mark.parametrize("module", sorted({"torch_npu", "torch.npu", *MODULES} - {TRANSFER}))
def test_missing_names_say_that_they_are_not_simulated(module):
    with pytest.raises(AttributeError, match=r"\.npu_absent is not simulated"):
        importlib.import_module(module).npu_absent  # noqa: B018
    for statement in (f"import {module}.absent.deeper", f"from {module} import absent"):
        with pytest.raises(ModuleNotFoundError, match=r"\.absent is not simulated"):
            exec(statement)
    assert importlib.util.find_spec(f"{module}.absent") is None


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
        elif isinstance(node, ast.Call):
            yield from re.findall(r"^(?:\w+\.)?import_module\('([\w.]+)'", ast.unparse(node))


def test_only_the_pytest_plugin_imports_upward():
    upward = {
        path.relative_to(ROOT / "npu_sim_tools").parts[0]
        for path in (ROOT / "npu_sim_tools").rglob("*.py")
        for name in imports_of(path)
        if name.partition(".")[0] in ("torch", "torch_npu", "torch_npu_sim")
    }
    assert upward == {"pytest_plugin"}


def test_each_op_is_where_torch_npu_puts_it():
    torch_npu.op_plugin.atb._atb_ops._register_atb_extensions()
    schemas = (ROOT / "csrc/chip/npu_schemas.txt").read_text()
    defined = {op.partition(".")[0] for op in torch._C._dispatch_get_all_op_names()}
    in_atb = set()
    for namespace, name in set(re.findall(r"^(npu|atb)::(\w+)", schemas, re.MULTILINE)):
        module = ops.module_of_atb_op(name) if namespace == "atb" else "torch_npu"
        in_atb |= {name} if module == "torch_npu.atb" else set()
        owners = importlib.import_module(module), getattr(torch.ops, namespace)
        if f"{namespace}::{name}" in defined:
            assert name == "get_npu_format" or len({getattr(each, name) for each in owners}) == 1
        elif name not in vars(torch_npu):
            for owner in owners:
                with pytest.raises(AttributeError, match=f"{name} is not simulated"):
                    getattr(owner, name)
    assert len(in_atb) == 11
    assert {"npu_ring_mla", "_npu_paged_attention_v2"} < in_atb
