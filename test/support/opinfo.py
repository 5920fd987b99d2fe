"""PyTorch's OpInfo database, as cases that run on both devices."""

import copy
import random
import zlib

import numpy as np
import pytest
import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_utils import SEED
from torch.utils._pytree import tree_leaves

from support import to_device
from torch_npu_sim import _C

QUICK_SHARE = 0.15

# invoke() seeds both devices instead.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
UNINITIALISED = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
}  # fmt: skip

# Jiterator runs only on CUDA, and the others take only sparse tensors.
DENSE_OPS = [
    op
    for op in common_methods_invocations.op_db
    if op.supported_dtypes("cpu") and not op.name.startswith(("jiterator", "sparse."))
]


def entries(salt, skipped=()):
    """Every entry as a parameter. Those outside a seeded share are marked slow."""

    def marks(op):
        quick = zlib.crc32(f"{salt} {op.full_name}".encode()) / 2**32 < QUICK_SHARE
        return [] if quick else [pytest.mark.slow]

    chosen = (op for op in DENSE_OPS if op.full_name not in skipped)
    return [pytest.param(op, id=op.full_name, marks=marks(op)) for op in chosen]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def sample_inputs(op, dtype, requires_grad):
    """As op.sample_inputs(), which spends a fifth of a second on inspecting the stack."""
    made = iter(op.sample_inputs_func(op, "cpu", dtype, requires_grad))
    while True:
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(SEED)
        if (sample := next(made, None)) is None:
            return
        yield sample


def samples(op, dtype, requires_grad=False):
    """The (args, kwargs) of each dense sample, on the CPU."""
    for sample in sample_inputs(op, dtype, requires_grad):
        call = ([sample.input, *sample.args], dict(sample.kwargs))
        if all(tensor.layout == torch.strided for tensor in tensors_in(call)):
            yield call


def on(device, op, call):
    """A private copy of a sample for `device`."""
    args, kwargs = to_device(call, device)
    if "device" in kwargs:
        kwargs["device"] = device
    # PyTorch wants these on the CPU whatever the device.
    if op.name == "tensor_split":
        args[1] = copy.deepcopy(call[0][1])
    return args, kwargs


def invoke(function, call):
    """Random ops draw the same numbers on either device."""
    with torch.random.fork_rng(devices=[]):
        torch.npu.manual_seed(0)
        _C.seed_cpu_like_a_card(0)
        return function(*call[0], **call[1])
