"""torch_npu.utils, memory snapshots, and the settings that only tune a card."""

import os
import pickle

import pytest
import torch
import torch_npu
from torch_npu import utils

from support import assert_same, npu
from torch_npu_sim import use_chip
from torch_npu_sim.npu import options, tuning


def test_combined_tensors_share_one_buffer():
    weight, bias = torch.nn.Parameter(npu([[1, 2], [3, 4]])), npu([5])
    combined = utils.npu_combine_tensors([weight, bias])
    combined.mul_(2)
    assert (weight.tolist(), bias.tolist()) == ([[2, 4], [6, 8]], [10])
    utils.get_part_combined_tensor(combined, 3, 2).zero_()
    assert (weight.tolist(), bias.tolist()) == ([[2, 4], [6, 0]], [0])
    assert utils.is_combined_tensor_valid(combined, [weight, bias])
    assert not utils.is_combined_tensor_valid(combined, [weight, bias.clone()])
    assert utils.npu_combine_tensors([weight], require_copy_value=False).tolist() == [0] * 5
    assert utils.npu_combine_tensors([]) is None
    with pytest.raises(RuntimeError, match="outside the combined tensor"):
        utils.get_part_combined_tensor(combined, 4, 2)
    for other, phrase in [
        (None, "`None`"),
        (bias.float(), "same dtype"),
        (bias.cpu(), "on NPU"),
        (weight.T, "contiguous"),
    ]:
        with pytest.raises(RuntimeError, match=phrase):
            utils.npu_combine_tensors([bias, other])


def test_save_async(tmp_path):
    utils.save_async({"x": npu([1, 2])}, tmp_path / "saved")
    assert_same(torch.load(tmp_path / "saved"), {"x": npu([1, 2])})


def test_thread_affinity():
    cores = os.sched_getaffinity(0)
    one = [min(cores)] * 2
    for given in (one, [one, one]):
        utils.set_thread_affinity(given)
        bound = os.sched_getaffinity(0)
        utils.reset_thread_affinity()
        assert (bound, os.sched_getaffinity(0)) == ({min(cores)}, cores)
    for bad in ([], [1, 0], [-1, 0], [[0, 1, 2]], 3):
        with pytest.raises(ValueError, match="Invalid core range"):
            utils.set_thread_affinity(bad)


def test_snapshots_have_the_cards_totals(tmp_path):
    def requested(pool):
        found = [x for x in torch.npu.memory_snapshot() if x["device"] == 1]
        return sum(x["requested_size"] for x in found if x["segment_type"] == pool)

    with pytest.warns(UserWarning, match="history of allocations is not simulated"):
        torch.npu.memory._record_memory_history(max_entries=10)
    before = requested("small"), requested("large")
    kept = [torch.empty(size, dtype=torch.uint8, device="npu:1") for size in (100, 3 << 20)]
    assert [requested("small") - before[0], requested("large") - before[1]] == [*map(len, kept)]
    torch.npu.memory._dump_snapshot(tmp_path / "snapshot")
    torch.npu.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    blocks = [block for x in snapshot["segments"] if x["device"] == 1 for block in x["blocks"]]
    used = [block for block in blocks if block["state"] == "active_allocated"]
    assert sum(block["size"] for block in blocks) == torch.npu.memory_reserved(1)
    assert sum(block["size"] for block in used) == torch.npu.memory_allocated(1)
    assert "total_allocated" in torch.cuda._memory_viz.segsum(snapshot)
    assert torch.npu.memory_snapshot((0, 1)) == []


def test_names_that_only_import():
    from torch_npu import _inductor  # noqa: F401
    from torch_npu.npu.memory import MemPool, NPUPluggableAllocator, use_mem_pool
    from torch_npu.profiler import dynamic_profile

    for use in (MemPool, NPUPluggableAllocator, use_mem_pool, lambda: dynamic_profile.step()):
        with pytest.raises((AttributeError, NotImplementedError), match="not simulated"):
            use()


@pytest.mark.usefixtures("switches")
def test_options_can_be_read_back(monkeypatch):
    monkeypatch.setattr(options, "_given", {})
    get = torch_npu._C._npu_getOption
    assert get("ACL_OP_DEBUG_LEVEL") is None
    torch_npu._C._npu_setOption({"ACL_OP_DEBUG_LEVEL": "2", "ALLOW_MATMUL_HF32": "enable"})
    assert (get("ACL_OP_DEBUG_LEVEL"), torch.npu.matmul.allow_hf32) == (b"2", True)
    torch.npu.matmul.allow_hf32 = False
    assert get("ALLOW_MATMUL_HF32") == b"disable"
    assert torch.npu.get_mm_bmm_format_nd()
    torch.npu.set_mm_bmm_format_nd(False)
    assert not torch.npu.get_mm_bmm_format_nd()


def test_a_streams_limit_overrides_its_cards(monkeypatch):
    def cores():
        return tuple(torch.npu.get_stream_limit(stream).values())

    monkeypatch.setattr(tuning, "_device_limits", {})
    with use_chip("A2"):
        stream = torch.npu.Stream()
        assert cores() == (20, 40)
        torch.npu.set_device_limit(0, cube_num=8)
        torch.npu.set_stream_limit(stream, vector_num=4)
        assert cores() == (8, 4)
        torch.npu.reset_stream_limit(stream)
        assert cores() == (8, 40)
    with pytest.raises(RuntimeError, match="already been called"):
        torch.npu.set_device_limit(0, cube_num=8)
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.npu.get_device_limit(2)


def test_settings_check_their_arguments(monkeypatch):
    monkeypatch.setattr(tuning, "_task_queue", None)
    torch.npu.set_task_queue_enable("2")
    assert torch.npu.get_task_queue_enable() == 2
    with pytest.raises(RuntimeError, match="must be 0, 1, or 2"):
        torch.npu.set_task_queue_enable(3)
    with pytest.raises(RuntimeError, match="must be an int"):
        torch.npu.set_op_timeout_ms(1.5)
    with pytest.raises(TypeError, match="stream should be a Stream"):
        torch_npu.erase_stream(npu([1]), 0)


def test_a_deterministic_region_is_one_in_backward_too():
    x, seen = npu([1]).requires_grad_(), []
    inside = torch.npu.enable_deterministic_with_backward(x) * 2
    inside.register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
    seen.append(torch.are_deterministic_algorithms_enabled())
    after = torch.npu.disable_deterministic_with_backward(inside * 3)
    seen.append(torch.are_deterministic_algorithms_enabled())
    after.backward()
    assert (seen, x.grad.item()) == ([True, False, True], 6)
    assert not torch.are_deterministic_algorithms_enabled()
