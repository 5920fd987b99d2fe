"""Memory statistics, the card's capacity, and the host memory behind it."""

import gc

import pytest
import torch

import torch_npu_sim
from support import run_code

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="npu:1")


@pytest.fixture(autouse=True)
def empty_card():
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats(1)
    assert torch.npu.memory_reserved(1) == 0


@pytest.mark.parametrize(
    ("chip", "size", "allocated", "reserved"),
    [
        ("A2", 0, 0, 0),
        ("A2", 480, 512, 2 * MIB),
        ("A2", 512, 1024, 2 * MIB),
        ("A5", 512, 512, 2 * MIB),
        ("A2", MIB, MIB + 512, 20 * MIB),
        ("A2", 10 * MIB, 10 * MIB + 512, 12 * MIB),
    ],
)
def test_rounding(chip, size, allocated, reserved):
    with torch_npu_sim.use_chip(chip):
        tensor = allocate(size)
        assert torch.npu.memory_allocated(tensor.device) == allocated
        assert torch.npu.memory_stats(1)["reserved_bytes.all.current"] == reserved
        free, total = torch.npu.mem_get_info("npu:1")
        assert total - free == reserved
    del tensor
    assert (torch.npu.memory_allocated(1), torch.npu.max_memory_allocated(1)) == (0, allocated)
    assert torch.npu.memory_reserved(1) == reserved


def test_results_count_and_scratch_does_not():
    x = torch.ones(512, 512, dtype=torch.float16, device="npu:1")
    product = x @ x  # Computed through three float32 copies.
    assert torch.npu.max_memory_allocated(1) == x.nbytes + product.nbytes
    torch.cat([x, x], out=product.resize_(0))
    assert torch.npu.memory_allocated(1) == 3 * x.nbytes


def test_memory_fraction():
    torch.npu.set_per_process_memory_fraction(1.5 * MIB / torch.npu.mem_get_info()[1], 1)
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"1\.50 MiB allowed"):
            allocate(2 * MIB)
    finally:
        torch.npu.set_per_process_memory_fraction(1.0, 1)


def test_full_card_leaves_tensors_intact():
    run_code(
        """
        import pytest
        x = torch.ones(10 * 2**20, device="npu")
        small = torch.arange(3.0, device="npu")
        before = torch.npu.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError) as caught:
            x + 1
        assert str(caught.value).startswith(
            "NPU out of memory. Tried to allocate 40.00 MiB (NPU 0; 64.00 MiB total capacity; "
            "40.00 MiB already allocated; 40.00 MiB current active; 22.00 MiB free; 42.00 MiB "
            "reserved in total by PyTorch).If reserved memory is >> allocated memory"
        ), caught.value
        for exhaust in (
            lambda: x.clone(),
            lambda: small.resize_(x.shape),
            lambda: torch.neg(x, out=small),
            lambda: small.set_(small.untyped_storage(), 0, x.shape),
            lambda: x[:2**19, None] * x[:2**19],  # A tebibyte, which the host must never try.
        ):
            with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
                exhaust()
            assert small.tolist() == [0, 1, 2] and torch.npu.memory_allocated() == before
        with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
            torch.empty(2**61, dtype=torch.uint8, device="npu")
        assert x.sum().item() == len(x) and torch.npu.memory_stats()["num_ooms"] == 7
        """,
        env={"NPU_SIM_MEMORY": "64MiB"},
    )


def test_host_pays_only_for_touched_memory():
    run_code(
        """
        from torch_npu_sim import _C
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        before = resident()
        tensors = [torch.empty(2**24, dtype=torch.uint8, device="npu") for _ in range(3800)]
        assert resident() - before < 2**26
        for tensor in tensors[:100]:
            tensor.zero_()
        del tensors, tensor
        assert _C.cached_host_bytes() <= 2**30 + 2**21
        torch.npu.empty_cache()
        assert resident() - before < 2**26
        """,
        env={"NPU_SIM_SOC": "A2"},
    )


@pytest.mark.parametrize(("chip", "gib"), [("910B3", 60.97), ("910B4", 29.50), ("A3", 61.27)])
def test_the_driver_keeps_part_of_a_card(chip, gib):
    """The capacities are those in zai-org/CogVideo#63, sgl-project/sglang#29838 and other logs."""
    refusal = pytest.raises(torch.OutOfMemoryError, match=f"{gib:.2f} GiB total")
    with torch_npu_sim.use_chip(chip), refusal:
        torch.empty(int(gib + 1) * 2**30, dtype=torch.uint8, device="npu")
