"""With the executor blocked, nothing is computed, copied or read on a card."""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch_npu

from support import npu
from support.opinfo import UNINITIALISED, entries, invoke, on, samples, tensors_in
from torch_npu_sim import _C


@contextlib.contextmanager
def blocked():
    _C.block_launches(True)
    try:
        yield
    finally:
        _C.block_launches(False)


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("op", entries("launches", {"to_sparse", *UNINITIALISED}))
def test_only_views_need_no_launch(op):
    warnings.simplefilter("ignore")
    supported = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str)
    for sample in itertools.islice(samples(op, dtype), 8):
        call = on("npu", op, sample)
        memory = {tensor.untyped_storage()._cdata for tensor in tensors_in(call)}
        try:
            with blocked():
                results = tensors_in(invoke(op, call))
        except RuntimeError as error:
            assert "blocked" in str(error)  # noqa: PT017
            continue
        for result in results:
            assert result.is_cpu or not result.numel() or result.untyped_storage()._cdata in memory


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.ones(2, 4)),
        lambda x: x.to("npu:1"),
        lambda x: x.half(),
        lambda x: x[0, 0].item(),
        lambda x: bool(x[0, 0]),
        lambda x: x.tolist(),
        lambda x: x.untyped_storage().cpu(),
        lambda x: x.argsort(),
        lambda x: x.max(),
        lambda x: x.add_(1),
        lambda x: torch._foreach_add_([x], 1),
        lambda x: torch._amp_foreach_non_finite_check_and_unscale_([x[0]], x[1, 0], x[1, 1]),
        lambda x: torch_npu.npu_swiglu(x),
        lambda x: torch_npu.npu_format_cast(x, 29),
        lambda x: torch_npu.npu_get_float_status(x),
    ],
)
@pytest.mark.usefixtures("lenient")
def test_each_kind_of_work_is_launched(work):
    x = npu([[2] * 4] * 2, torch.float32)
    with blocked(), pytest.raises(RuntimeError, match="blocked"):
        work(x)
    assert x.eq(2).all()


def test_collectives_are_launched(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    x = npu([1, 2])
    try:
        for work in (
            dist.all_reduce,
            lambda x: dist.broadcast(x, 0),
            lambda x: dist.all_gather([x], x),
        ):
            with blocked(), pytest.raises(RuntimeError, match="blocked"):
                work(x)
    finally:
        dist.destroy_process_group()
