"""Helpers that several test folders share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

ROOT = Path(__file__).resolve().parents[2]
INF, NAN = float("inf"), float("nan")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def npu(values, dtype=torch.float16, device="npu"):
    """Built on the host, so that Inf and NaN arrive as they are."""
    return torch.tensor(values, dtype=dtype).to(device)


def to_device(tree, device="npu"):
    """Copies every dense tensor, keeping its strides, offset, flags and sharing."""
    storages, tensors = {}, {}

    def move(tensor):
        if id(tensor) not in tensors:
            source = tensor.untyped_storage()
            if source._cdata not in storages:
                copy = torch.UntypedStorage(source.nbytes(), device=device)
                storages[source._cdata] = copy.copy_(source)
            moved = torch.empty(0, dtype=tensor.dtype, device=device).set_(
                storages[source._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            torch._C._set_conj(moved, tensor.is_conj())
            torch._C._set_neg(moved, tensor.is_neg())
            tensors[id(tensor)] = moved.requires_grad_(tensor.requires_grad)
        return tensors[id(tensor)]

    return tree_map_only(torch.Tensor, move, tree)


def _plainly_equal(actual, expected):
    """Settles most comparisons at a tenth of assert_close's cost."""
    return (
        type(actual) is type(expected) is torch.Tensor
        and not any(
            x.is_nested or x.is_meta or x.layout != torch.strided for x in (actual, expected)
        )
        and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        and actual.dtype in (*FLOATS, *INTEGERS, torch.bool)
        and torch.allclose(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
    )


def assert_same(actual, expected, **options):
    """Exactly equal values, with NaN equal to NaN, on whatever devices."""
    assert_near(actual, expected, **{"rtol": 0, "atol": 0, "equal_nan": True, **options})


def assert_near(actual, expected, **options):
    values_only = options.get("equal_nan") and not options.get("check_stride")
    if not (values_only and _plainly_equal(actual, expected)):
        torch.testing.assert_close(actual, expected, check_device=False, **options)


def run(*command, status=0, env=None, **options):
    """Runs a Python command line in a fresh process, and checks its exit status."""
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        **options,
    )
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done


def run_code(code, prelude="import torch, torch_npu_sim\n", **options):
    return run("-c", prelude + textwrap.dedent(code), **options)


def npu_sim(*arguments, **options):
    return run("-m", "npu_sim_tools", *arguments, **options)


def write(path, text):
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path
