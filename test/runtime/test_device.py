"""Cards, streams, events, generators, copies, storage and printing."""

import copy
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import INF, NAN, assert_same, npu


def test_current_card():
    with torch.npu.device("npu:1"):
        assert torch.ones(1).npu().device == torch.empty(1, device="npu").device
        assert torch.npu.current_device() == torch.accelerator.current_device_index() == 1
        assert (torch.ones(2, device="npu:0") + 1).device.index == 0
    assert torch.npu.current_device() == 0
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.accelerator.device_count() == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="npu:2"),
        lambda: torch.ones(1).to("npu:2"),
        lambda: torch.tril_indices(2, 2, device="npu:2"),
        lambda: torch.npu.set_device(2),
        lambda: torch.npu.Stream(2),
        lambda: torch.npu.memory_allocated(2),
        lambda: torch.Generator("npu:2"),
    ],
)
def test_missing_card(use):
    with pytest.raises(
        RuntimeError, match=r"npu:2 does not exist.*npu:0 to npu:1.*NPU_SIM_DEVICES"
    ):
        use()


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
def test_mixed_devices_are_refused(other):
    a, b = torch.ones(2, 2, device="npu:0"), torch.ones(2, 2, device=other)
    for mix in (torch.add, torch.mm, torch.maximum, lambda x, y: torch.cat([x, y])):
        for pair in ((a, b), (b, a)):
            with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                mix(*pair)
    for mix in (
        lambda: torch.neg(a, out=b),
        lambda: b[a.long()],
        lambda: b.sum().add_(a.sum()),
        lambda: torch.stack([a.sum(), b.sum()]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()


def test_host_scalars_and_indices_are_accepted():
    x = torch.arange(4.0, device="npu:1")
    assert (torch.tensor(2.0) * x[torch.tensor([3, 1])]).tolist() == [6, 2]


def test_streams_and_events():
    side, default = torch.npu.Stream(1), torch.npu.default_stream()
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side != torch.npu.default_stream(1)
        start.record()
        time.sleep(0.01)
        side.record_event(end)
        torch.ones(1, device="npu").record_stream(side)
    default.wait_stream(side)
    default.wait_event(end)
    torch.npu.synchronize()
    assert (torch.npu.current_stream(), torch.npu.current_device()) == (default, 0)
    assert start.elapsed_time(end) >= 10 > -10 >= end.elapsed_time(start)
    with pytest.raises(RuntimeError, match="does not match recording stream's device"):
        end.record(default)


def test_each_thread_has_its_own_current_stream():
    with torch.npu.stream(side := torch.npu.Stream()), ThreadPoolExecutor(1) as other:
        assert other.submit(torch.npu.current_stream).result() == torch.npu.default_stream() != side


def test_pinned_memory_and_non_blocking_copies():
    host = torch.arange(100_000.0)
    pinned = host.pin_memory()
    assert pinned[5:].is_pinned()
    assert not host.is_pinned()
    assert_same(pinned.to("npu", non_blocking=True).to("cpu", non_blocking=True), host)


def test_copies_keep_pending_conjugation_and_negation():
    host = torch.randn(3, 2, dtype=torch.complex64)
    x = host.npu()
    assert_same(x.conj().clone().cpu(), host.conj())
    assert_same(x.conj().imag.to("npu:1"), -host.imag)
    assert_same(x.t().conj().cpu(), host.mH)


def test_resize_and_set_keep_data_and_views():
    x = torch.arange(4.0, device="npu:1")
    view = x[1:3]
    x.resize_(100_000)
    x[1] = 9
    assert (view.tolist(), x.untyped_storage().device.index) == ([9, 2], 1)
    x.untyped_storage().resize_(8)
    assert torch.empty(0, device="npu:1").set_(x.untyped_storage()).tolist() == [0, 9]
    assert x.set_().shape == (0,)


def test_freed_storage_is_an_error_and_not_a_crash():
    x = torch.ones(100, device="npu")
    x.untyped_storage().resize_(0)
    for use in (x.exp, x.max, x.cpu, x.zero_, x.__repr__):
        with pytest.raises(RuntimeError, match="needs 400 bytes, but its storage was resized to 0"):
            use()


def test_a_strided_view_of_shrunk_storage_is_an_error():
    x, one = torch.ones(100, 100, device="npu"), torch.ones(1, device="npu")
    column = x[:, 0]
    x.untyped_storage().resize_(800)
    check = torch._amp_foreach_non_finite_check_and_unscale_
    for use in (column.sum, column.max, column.cpu, lambda: check([column], one, one)):
        with pytest.raises(RuntimeError, match="storage was resized to 800"):
            use()


def test_copy_on_write():
    original = torch.ones(3, device="npu")
    lazy = original._lazy_clone()
    lazy.add_(1)
    assert (original.tolist(), lazy.tolist()) == ([1] * 3, [2] * 3)


@pytest.mark.usefixtures("on_910a")
def test_printing_trips_no_rule():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            host = torch.tensor([INF, NAN, 60000, 1e-7], dtype=dtype).expand([1] * 8 + [2, 4])
            text = repr(host.contiguous().npu())
            assert repr(host).partition("]")[0] in text
            assert "device='npu:0'" in text
    assert not torch.npu.get_npu_overflow_flag()


def test_deepcopy_and_pickle():
    x = torch.arange(6.0, device="npu:1")
    for whole, part in (copy.deepcopy((x, x[2:])), pickle.loads(pickle.dumps((x, x[2:])))):
        assert (whole.device, part.tolist()) == (x.device, [2, 3, 4, 5])
        assert whole.data_ptr() != x.data_ptr()


def test_typed_tensors():
    x = torch.npu.LongTensor([1, 2])
    assert (x.device.type, x.dtype, x.type()) == ("npu", torch.int64, "torch.npu.LongTensor")
    assert isinstance(x, torch.npu.LongTensor)
    assert not isinstance(x.cpu(), torch.npu.LongTensor)
    assert_same(torch.ones(1).type(torch.npu.HalfTensor), npu([1]))
    assert torch.ones(1).type(x.type()).device == x.device


def test_dlpack_round_trip():
    x = torch.arange(3.0, device="npu:1")
    shared = torch.from_dlpack(x)
    shared.add_(1)
    assert (shared.device, x.tolist()) == (x.device, [1, 2, 3])
