"""Running out of memory, on the card and on the host."""

import gc
import itertools

import pytest
import torch

from support import run_code
from support.models import MaskedTransformer, train_masked_transformer
from torch_npu_sim import _C


@pytest.mark.usefixtures("either_mode")
def test_failure_at_each_allocation_of_a_training_step():
    model = MaskedTransformer().npu()
    gc.collect()
    baseline = torch.npu.memory_allocated()
    for position in itertools.count():
        _C.fail_allocation_after(position)
        try:
            train_masked_transformer(model, torch.npu.amp.GradScaler(1.0), steps=1)
        except torch.OutOfMemoryError:
            pass
        else:
            break
        finally:
            _C.fail_allocation_after(-1)
        model.zero_grad()
        if torch.npu.memory_allocated() != baseline:
            gc.collect()
        stats = torch.npu.memory_stats()
        assert stats["allocated_bytes.all.current"] == baseline, position
        for name in ("allocation.all", "allocated_bytes.all", "reserved_bytes.all"):
            assert stats[f"{name}.current"] == stats[f"{name}.allocated"] - stats[f"{name}.freed"]
    assert position > 200
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_host_exhaustion_is_not_blamed_on_the_card():
    run_code(
        """
        import pytest, resource
        x = torch.ones(2**15, device="npu")
        (x[:, None] * x[:64]).max()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28, -1))
        before, hoard = torch.npu.memory_allocated(), []
        for exhaust in (
            lambda: torch.empty(2**30, device="npu"),
            lambda: x[:, None] * x,
            lambda: [hoard.append(torch.empty(2**14, device="npu")) for _ in range(2**14)],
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
