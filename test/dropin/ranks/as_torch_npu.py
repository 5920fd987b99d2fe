"""What hccl refuses and adds, on two ranks.

Messages and values are those of torch_npu's ProcessGroupHCCL.cpp and distributed_c10d.py, and of
the sources that csrc/distributed/limits.cpp names.
"""

import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch.distributed import ReduceOp

from torch_npu_sim import trace, use_chip

# isort: split
import torch_npu
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

rank = int(os.fork() == 0)
other = 1 - rank
torch.set_num_threads(1)
torch.npu.set_device(rank)
store = dist.FileStore(sys.argv[1], 2)
dist.init_process_group("hccl", store=store, rank=rank, world_size=2)
CHIPS = ("910A", "310P3", "A2", "A3", "950")


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def mine(first, second, dtype=torch.float32):
    return npu([first, second][rank], dtype)


def backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def raises(words, kind=RuntimeError):
    return pytest.raises(kind, match=words)


def reductions(dtype, op=ReduceOp.SUM):
    """By torch_npu's name for each. A call reduces 2 and 3, and returns rank 0's result."""
    x, out = npu([0, 0], dtype), npu([0], dtype)

    def coalesced():
        with dist._coalescing_manager():
            dist.reduce_scatter_tensor(out, x, op)

    def run(call, result):
        x.copy_(mine([2, 2], [3, 3], dtype))
        out.copy_(npu([0], dtype))
        call()
        return result.tolist()[0]

    calls = {
        "allreduce": (lambda: dist.all_reduce(x, op), x),
        "allreduce_coalesced": (lambda: dist.all_reduce_coalesced([x], op), x),
        "reduce": (lambda: dist.reduce(x, 0, op), x),
        "reduce_scatter": (lambda: dist.reduce_scatter(out, list(x.split(1)), op), out),
        "_reduce_scatter_base": (lambda: dist.reduce_scatter_tensor(out, x, op), out),
        "reduce_scatter_tensor_coalesced": (coalesced, out),
    }
    return {name: partial(run, *call) for name, call in calls.items()}


def assert_reduces(calls, expected):
    for name, call in calls.items():
        result = call()
        assert result == expected or (name, rank) == ("reduce", 1), (name, result)


def test_reducible_dtypes():
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.bfloat16):
        with use_chip("A2"):
            assert_reduces(reductions(dtype), 5)
    for dtype, spelling in ((torch.float64, "kDouble"), (torch.uint64, "ScalarType::UInt64")):
        assert_reduces(reductions(dtype), 5)
        for chip in CHIPS[:-1]:
            with use_chip(chip):
                for name, call in reductions(dtype).items():
                    with raises(f"HCCL {name}: Unsupported data type at::{spelling}"):
                        call()
    for dtype, expected in ((torch.uint8, 5), (torch.bool, True)):
        for name, call in reductions(dtype).items():
            if "scatter" in name:
                with raises("Unsupported data type at::kByte/at::kBool"):
                    call()
            else:
                assert_reduces({name: call}, expected)
    for dtype in (torch.uint16, torch.uint32, torch.float8_e4m3fn):
        with raises("HCCL allreduce: Unsupported data type"):
            dist.all_reduce(npu([1], dtype))
    for op, expected in ((ReduceOp.MAX, 2**63 + 1), (ReduceOp.MIN, 7), (ReduceOp.SUM, 2**63 + 8)):
        dist.all_reduce(x := mine([2**63 + 1], [7], torch.uint64), op)
        assert x.tolist() == [expected]


def test_gaps_of_each_chip():
    for dtype, op, expected, lacking in (
        (torch.int16, ReduceOp.SUM, 5, {"910A"}),
        (torch.int16, ReduceOp.MAX, 3, {"910A", "310P3"}),
        (torch.int16, ReduceOp.PRODUCT, 6, {*CHIPS}),
        (torch.int64, ReduceOp.SUM, 5, {"310P3"}),
        (torch.half, ReduceOp.PRODUCT, 6, set()),
    ):
        for chip in CHIPS:
            with use_chip(chip):
                if chip in lacking:
                    with raises("EI0003"):
                        reductions(dtype, op)["allreduce"]()
                else:
                    assert_reduces(reductions(dtype, op), expected)
    with raises(r"data type\[bfloat16\] not supported for PRODUCT"):
        reductions(torch.bfloat16, ReduceOp.PRODUCT)["allreduce"]()
    with use_chip("310P3"), raises("HcclBroadcast"):
        dist.broadcast(npu([1]), 0)


def test_refusals_are_findings_and_can_be_lifted():
    for name, expected in (("BAND", 2), ("BOR", 3), ("BXOR", 1)):
        for call in reductions(torch.int32, getattr(ReduceOp, name)).values():
            with raises(f"Cannot use ReduceOp.{name} with HCCL"):
                call()
        with use_chip("A2", strict=False):
            assert_reduces(reductions(torch.int32, getattr(ReduceOp, name)), expected)
    with use_chip("A2"), trace() as traced:
        assert reductions(torch.float64)["allreduce"]() == 5
    assert [(found.kind, found.dtype) for found in traced.findings] == [("refused", "float64")]


def test_averages():
    for chip in ("A2", "950"):
        with use_chip(chip):
            assert_reduces(reductions(torch.int32, ReduceOp.AVG), 2)
            dist.all_reduce(x := mine([-1, 200], [-2, 251], torch.int16), ReduceOp.AVG)
            dist.all_reduce(y := mine([200], [251], torch.uint8), ReduceOp.AVG)
            assert (x.tolist(), y.item()) == ([-1, 225], 225)
    dist.reduce(x := mine([2], [8]), 0, ReduceOp.AVG)
    assert x.item() == [5, 4][rank]
    with use_chip("910A"):
        dist.all_reduce(x := npu([40000], torch.half), ReduceOp.AVG)
        assert (x.item(), torch.npu.get_npu_overflow_flag()) == (65504 / 2, True)


def test_premultiplied_sums():
    halve = torch_npu.distributed._make_hccl_premul_sum(0.5)
    assert_reduces(reductions(torch.float32, halve), 2.5)
    dist.all_reduce(x := npu([40000], torch.half), halve)
    assert x.item() == 40000
    dist.reduce_scatter_tensor(npu([0]), x := npu([2, 4]), halve)
    dist.reduce_scatter(npu([0]), list((y := npu([2, 4])).split(1)), halve)
    assert (x.tolist(), y.tolist()) == ([1, 2], [2, 4])
    with raises("PreMulSum Data type must be"):
        dist.all_reduce(npu([1], torch.int32), halve)


def test_movable_dtypes():
    for dtype in (torch.int16, torch.uint32, torch.float64, torch.float8_e5m2, torch.bool):
        dist.all_gather_into_tensor(x := npu([0] * 4, dtype), mine([0, 1], [1, 1], dtype))
        dist.all_to_all_single(y := npu([0] * 2, dtype), mine([0, 1], [1, 1], dtype))
        assert (x.tolist(), y.tolist()) == ([0, 1, 1, 1], [rank, 1])
    with raises("Unsupported data type for HCCL process group"):
        dist.all_to_all_single(*(npu([1, 1], torch.float8_e4m3fnuz) for _ in range(2)))
    dist.all_reduce(x := mine([1j], [2], torch.complex64))  # Torch passes it as floats.
    assert x.item() == 2 + 1j


def test_layouts():
    def turned():
        return torch.arange(4.0).reshape(2, 2).npu().t()

    plain = partial(torch.zeros, 2, 2, device="npu")
    for call in (
        lambda: dist.reduce(turned(), 0),
        lambda: dist.recv(turned(), other),
        lambda: dist.all_gather([plain(), plain()], turned()),
        lambda: dist.all_gather_into_tensor(turned(), npu([[1, 2]])),
        lambda: dist.gather(turned(), None if rank else [plain(), plain()]),
        lambda: dist.scatter(turned(), None if rank else [plain(), plain()]),
        lambda: dist.reduce_scatter(turned(), [plain(), plain()]),
        lambda: dist.reduce_scatter_tensor(npu([[0, 0]]), turned()),
        lambda: dist.all_to_all_single(plain(), turned()),
        lambda: dist.all_to_all_single(turned(), plain()),
        lambda: dist.all_to_all([plain(), plain()], [plain(), turned()]),
    ):
        with raises("Tensors must be contiguous"):
            call()
    with use_chip("910A"), raises("storage_offset must be 0"):
        dist.all_reduce(torch_npu.npu_format_cast(plain(), 29)[1:])
    with raises("non-overlapping and dense"):
        dist.all_gather(list(turned()), npu([1, 2]))
    with raises("identical type"):
        dist.group.WORLD.allreduce_coalesced([npu([1]), npu([1], torch.half)])
    dist.all_gather(parts := [turned(), turned()], plain() + npu([1, 2]))
    dist.reduce_scatter(x := plain(), [turned(), turned()])
    dist.all_reduce_coalesced([y := turned()])
    assert parts[other].tolist() == [[1, 2], [1, 2]]
    assert x.tolist() == y.tolist() == [[0, 4], [2, 6]]


def test_wrong_sizes():
    for words, call in {
        "world_size times input": lambda: dist.all_gather_into_tensor(npu([0] * 3), npu([1])),
        "output size times world": lambda: dist.reduce_scatter_tensor(npu([0]), npu([1] * 3)),
        "number of collective participants": lambda: dist.all_gather([npu([0])], npu([1])),
        "not equal in size or data": lambda: dist.all_to_all_single(npu([0] * 4), npu([1] * 2)),
        "does not divide equally": lambda: dist.all_to_all_single(npu([0] * 3), npu([1] * 3)),
        "Scalar tensors": lambda: dist.all_to_all_single(npu(0), npu(1)),
        "cannot be the same": lambda: dist.all_to_all_single(x := npu([1, 2]), x),
        "on the same device": lambda: dist.reduce_scatter(npu([0]).to(other), [npu([1])] * 2),
    }.items():
        with raises(words):
            call()
    with raises("scatter: invalid tensor size", ValueError):
        dist.scatter(npu([0]), [npu([1]), npu([1, 2])], src=rank)
    x = torch.full((2, 1000), float(rank)).npu()
    dist.all_to_all(list(x)[::-1], list(x))
    assert x.tolist() == [[1] * 1000, [0] * 1000]


def test_uneven_sizes():
    dist.all_gather(parts := [npu([0]), npu([0, 0])], mine([1], [2, 3]))
    dist.all_gather(some := [npu([]), npu([0])], mine([], [4]))
    assert [part.tolist() for part in parts + some] == [[1], [2, 3], [], [4]]
    if rank == 0:
        with pytest.warns(UserWarning, match="Implemented with allgather instead"):
            dist.gather(npu([5]), parts)
        assert torch.cat(parts).tolist() == [5, 6, 7]
    else:
        dist.gather(npu([6, 7]))
    with raises("group_dst", TypeError):
        dist.gather(npu([1]), group_dst=0)
    dist.gather_object(rank, objects := [None, None] if rank == 0 else None, group_dst=0)
    assert objects == [[0, 1], None][rank]
    dist.reduce_scatter(x := mine([0], [0, 0]), [npu([1]), npu([2, 3])])
    dist.reduce_scatter(y := npu([0, 0]), [npu([1, 2, 3])])
    assert (x.tolist(), y.tolist()) == [([2], [2, 4]), ([4, 6], [6, 0])][rank]
    rows, extra = [[1, 2], [3, 4], [5, 6]], torch_npu.distributed
    extra.all_gather_into_tensor_uneven(x := npu([[0, 0]] * 3), mine(rows[:1], rows[1:]), [1, 2])
    y = mine([[0, 0]], [[0, 0]] * 2)
    extra.reduce_scatter_tensor_uneven(y, x, [1, 2], ReduceOp.AVG, async_op=True).wait()
    assert (x.tolist(), y.tolist()) == (rows, [rows[:1], rows[1:]][rank])
    extra.all_to_all_vc(x := mine([0], [0] * 3), mine([1, 2, 3], [4]), [[1, 2], [0, 1]])
    assert x.tolist() == [[1], [2, 3, 4]][rank]


def test_tags_are_ignored():
    x, y = mine([1], [0]), mine([2], [0])
    if rank == 0:
        works = [dist.isend(x, 1, tag=1), dist.isend(y, 1, tag=2)]
    else:
        works = [dist.irecv(x, 0, tag=2), dist.irecv(y, 0, tag=-7)]
    assert all(work.wait() for work in works)
    assert (x.item(), y.item()) == (1, 2)
    with raises("ProcessGroupHCCL does not support recv"):
        dist.recv(x)
    with use_chip("950", strict=False):
        assert dist.recv(x) == 1 if rank == 0 else dist.send(x, 0) is None


def test_a_batch_has_one_work():
    theirs, own = npu([0] * 1000), npu([0])
    (work,) = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, own, rank),
            dist.P2POp(dist.irecv, theirs, other),
            dist.P2POp(dist.isend, npu([rank + 1] * 1000), other),
            dist.P2POp(dist.isend, npu([7]), rank),
        ]
    )
    work.wait()
    assert (theirs.tolist(), own.item()) == ([other + 1] * 1000, 7)
    backend().batch_isend_irecv(["isend", "irecv"], [npu([rank]), own], [other] * 2).wait()
    assert own.item() == other
    with raises("cannot be equal to self"):
        dist.isend(own, rank)
    wrong = [dist.P2POp(dist.isend, own, other), dist.P2POp(dist.irecv, theirs, other)]
    with raises("mismatch"):
        dist.batch_isend_irecv(wrong)[0].wait()
    torch.npu.synchronize()  # The error has been reported once, which is enough.


def test_coalescing():
    x, y, z = npu([1]), npu([2]), npu([rank])
    with dist._coalescing_manager(device=torch.device("npu"), async_ops=True) as manager:
        dist.all_reduce(x)
        dist.all_reduce(y)
        dist.broadcast(z, 1, async_op=True)
    manager.wait()
    assert (len(manager.works), x.item(), y.item(), z.item()) == (1, 2, 4, 1)


def group_with(config):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = config
    return dist.new_group(timeout=timedelta(seconds=77), pg_options=options)


def test_options():
    config = {"hccl_buffer_size": 300, "group_name": "tp", "hccl_exec_timeout": -1, "other": "x"}
    dist.all_reduce(x := npu([1]), group=(group := group_with(config)))
    options = backend(group).options
    assert (x.item(), options.hccl_config, options.global_ranks_in_group) == (2, config, [0, 1])
    assert (options._timeout.seconds, options.group_id) == (77, group.group_name)
    assert group._get_sequence_number_for_group() == 1
    for key, value, words in (
        ("hccl_buffer_size", "300", "should be int"),
        ("group_name", 1, "should be string"),
        ("hccl_exec_timeout", 2**31, "exceeds INT32_MAX"),
    ):
        with raises(f"Value type of {key} {words}"):
            dist.all_reduce(x, group=group_with({key: value}))


def test_a_group_made_by_hand():
    """As vllm-ascend does, and twice under one name."""
    for _ in range(2):
        own = dist.PrefixStore("by hand", store)
        group = dist.ProcessGroup(own, rank, 2)
        hccl = ProcessGroupHCCL(own, rank, 2, ProcessGroupHCCL.Options())
        hccl._set_sequence_number_for_group()
        group._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.CUSTOM, hccl)
        group.allreduce([x := npu([rank + 1])]).wait()
        assert x.item() == 3
    if rank == 0:
        hccl._set_default_timeout(timedelta(milliseconds=50))
        with raises("Timed out"):
            hccl.allreduce([x]).wait()
    dist.barrier()


def test_communicator_names():
    first, second = dist.new_group(), backend(dist.new_group())
    assert backend(first).get_hccl_comm_name(rank, init_comm=False) == ""
    assert backend(first).get_hccl_comm_name(rank) == f"group_name_{first.group_name}"
    second._set_hccl_comm_name("experts")
    assert second.get_hccl_comm_name(rank) == "experts"
    for hccl, name, words in (
        (second, "", "between 1 and 127"),
        (second, "again", "already set the name"),
        (backend(first), "late", "already set the name"),
    ):
        with raises(words):
            hccl._set_hccl_comm_name(name)
    assert dist.reinit_process_group(first) is first
    assert backend(first).get_hccl_comm_name(rank, init_comm=False) == ""
    assert dist.is_hccl_available()


def test_two_ranks_on_one_card():
    def on_card(card, **variables):
        with mock.patch.dict(os.environ, variables), torch.npu.device(card):
            dist.barrier(group := dist.new_group())
            dist.all_reduce(x := npu([1]), group=group)
        return x.item()

    with raises("EI0019.*ranks 0 and 1 both use card 0"):
        on_card(0)
    with raises("both use card 3"):
        on_card(rank, ASCEND_RT_VISIBLE_DEVICES=["3,4", "2,3"][rank])
    with use_chip("910A"), raises("EI0019"):
        on_card(0, HCCL_NPU_SOCKET_PORT_RANGE="auto")
    assert on_card(0, HCCL_NPU_SOCKET_PORT_RANGE="auto") == 2
    assert on_card(0, ASCEND_RT_VISIBLE_DEVICES=str(rank)) == 2
    assert on_card(0, GROUP_RANK=str(rank)) == 2
    with use_chip("A2", strict=False):
        assert on_card(0) == 2


def test_all_gather_has_a_gradient():
    x = npu([1]).requires_grad_()
    whole = dist.nn.functional._all_gather_base(npu([0, 0]), x)
    whole.backward(mine([1, 2], [10, 20]))
    assert x.grad.item() == [11, 22][rank]


def test_one_machine_listens_only_on_loopback():
    ours = {path.readlink().name for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    assert {row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in ours} == {"0100007F"}


for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
dist.destroy_process_group()
if rank == 0:
    assert os.wait()[1] == 0
print("finished")
