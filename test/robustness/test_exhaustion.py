"""Running out of memory, on the card and on the host."""

import gc
import itertools

import pytest
import torch

from support import assert_same, run_code
from support.models import MaskedTransformer, train_masked_transformer
from torch_npu_sim import _C


def runs_out_of_memory(allocations_granted, function, *arguments):
    _C.fail_allocation_after(allocations_granted)
    try:
        function(*arguments)
    except torch.OutOfMemoryError:
        return True
    finally:
        _C.fail_allocation_after(-1)
    return False


@pytest.mark.usefixtures("either_mode")
def test_failure_at_each_allocation_of_a_training_step():
    def step():
        train_masked_transformer(model, torch.npu.amp.GradScaler(1.0), steps=1)

    model = MaskedTransformer().npu()
    gc.collect()
    baseline = torch.npu.memory_allocated()
    for position in itertools.count():
        if not runs_out_of_memory(position, step):
            break
        model.zero_grad()
        if torch.npu.memory_allocated() != baseline:
            gc.collect()
        stats = torch.npu.memory_stats()
        assert stats["allocated_bytes.all.current"] == baseline, position
        for name in ("allocation.all", "allocated_bytes.all", "reserved_bytes.all"):
            assert stats[f"{name}.current"] == stats[f"{name}.allocated"] - stats[f"{name}.freed"]
    assert position > 200
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "call",
    [
        lambda x, a, b, i: torch.batch_norm(x, None, None, a, b, True, 0.1, 1e-5, False),
        lambda x, a, b, i: torch._native_batch_norm_legit(x, None, None, a, b, True, 0.1, 1e-5),
        lambda x, a, b, i: torch.sort(x, out=(a, i)),
        lambda x, a, b, i: torch.sort(x[0], out=(a, i[:0])),
        lambda x, a, b, i: torch.max(x, 0, out=(a, i[:0])),
        lambda x, a, b, i: torch.aminmax(x, dim=1, out=(a, b)),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_running_out_of_memory_changes_no_argument(call):
    host = [torch.randn(300, 200), torch.zeros(200), torch.ones(200), torch.zeros(1).long()]
    for position in itertools.count():
        arguments = [tensor.npu() for tensor in host]
        if not runs_out_of_memory(position, call, *arguments):
            break
        assert_same(arguments, host)
    assert position > 0


def test_our_own_fp32_copy_is_not_charged():
    run_code(
        """
        weight = torch.ones(2**14, 2**14, dtype=torch.half, device="npu")
        assert torch.nn.functional.linear(weight[:65], weight).unique().tolist() == [2**14]
        """,
        env={"NPU_SIM_MEMORY": "1280MiB"},
    )


def test_host_exhaustion_is_not_blamed_on_the_card():
    run_code(
        """
        import functools, pytest, resource
        x = torch.ones(2**15, device="npu")
        (x[:, None] * x[:64]).max()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**26, -1))
        before, hoard = torch.npu.memory_allocated(), []

        def fill_with(size):
            for _ in range(2**20):
                hoard.append(torch.empty(size, device="npu"))

        for exhaust in (
            lambda: torch.empty(2**30, device="npu"),
            lambda: x[:, None] * x,
            # Whichever size fills the host, the limit must not fall on a tensor's bookkeeping.
            *(functools.partial(fill_with, size) for size in (2**16, 2**14, 2**10, 1)),
        ):
            with pytest.raises(torch.OutOfMemoryError, match="The host ran out of memory"):
                try:
                    exhaust()
                finally:
                    hoard.clear()
            assert torch.npu.memory_allocated() == before
        assert x.sum().item() == 2**15
        """
    )
