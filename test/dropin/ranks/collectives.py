"""Run by torchrun on two ranks. Every expected value is worked out by hand."""

import os

import pytest
import torch
import torch.distributed as dist

from torch_npu_sim import use_chip

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank = dist.get_rank()
other = 1 - rank


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def mine(dtype=torch.float32):
    return npu([[1, 2], [10, 20]][rank], dtype)


def test_reductions():
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int64):
        dist.all_reduce(x := mine(dtype))
        assert x.tolist() == [11, 22]
    for op, expected in (("AVG", [5.5, 11]), ("MAX", [10, 20]), ("PRODUCT", [10, 40])):
        work = dist.all_reduce(mine(), getattr(dist.ReduceOp, op), async_op=True)
        (result,) = work.get_future().wait()
        assert (result.is_npu, result.tolist()) == (True, expected)
    dist.reduce(x := mine(), dst=1)
    assert x.tolist() == [[1, 2], [11, 22]][rank]
    dist.reduce_scatter_tensor(x := npu([0]), mine())
    dist.reduce_scatter(y := npu([0]), list(mine().split(1)), dist.ReduceOp.AVG)
    assert (x.item(), y.item()) == [(11, 5.5), (22, 11)][rank]
    dist.all_reduce_coalesced(pair := [mine(), mine()[:1]])
    assert [x.tolist() for x in pair] == [[11, 22], [11]]
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.all_reduce(npu([1, 2, 3])[::2])


def test_a_graph_replays_its_collectives():
    x, graph = mine(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x * 2
        dist.all_reduce(y, async_op=True).wait()
        dist.all_gather_into_tensor(z := torch.empty(4, device="npu"), y + rank)
    for factor in (1, 3):
        x.copy_(mine() * factor)
        graph.replay()
        assert z.tolist() == [22 * factor, 44 * factor, 22 * factor + 1, 44 * factor + 1]


def test_moves():
    dist.broadcast(x := mine(torch.int16), src=1)
    assert x.tolist() == [10, 20]
    dist.all_gather(parts := [npu([0, 0]), npu([0, 0])], mine())
    dist.all_gather_into_tensor(x := npu([[0, 0], [0, 0]]), mine())
    assert [part.tolist() for part in parts] == x.tolist() == [[1, 2], [10, 20]]
    dist.gather(-mine(), parts if rank == 0 else None)
    dist.scatter(x := mine(), parts if rank == 0 else None)
    assert x.tolist() == (-mine()).tolist()
    dist.all_to_all_single(x, mine())
    dist.all_to_all(parts := [npu([0]), npu([0])], list(mine().split(1)))
    assert x.tolist() == torch.cat(parts).tolist() == [[1, 10], [2, 20]][rank]


def test_point_to_point():
    x = npu([0, 0])
    exchange = [dist.P2POp(dist.isend, mine(), other), dist.P2POp(dist.irecv, x, other)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert x.tolist() == [[10, 20], [1, 2]][rank]
    if rank == 0:
        dist.send(mine(), 1)
    else:
        assert (dist.recv(x.zero_(), 0), x.tolist()) == (0, [1, 2])


def test_objects_and_groups():
    dist.all_gather_object(gathered := [None, None], {"rank": rank})
    dist.broadcast_object_list(message := [f"from {rank}"], src=1)
    assert (gathered, message) == ([{"rank": 0}, {"rank": 1}], ["from 1"])
    alone = dist.new_group([0])
    if rank == 0:
        dist.all_reduce(x := mine(), group=alone)
        assert x.tolist() == [1, 2]
    dist.barrier()


def test_reductions_obey_the_mode():
    for chip, expected in (("950", torch.inf), ("910A", 65504)):
        with use_chip(chip):
            dist.all_reduce(x := npu([40000], torch.float16))
            dist.reduce_scatter_tensor(
                y := npu([0], torch.float16), npu([40000] * 2, torch.float16)
            )
            assert x.item() == y.item() == expected
            assert torch.npu.utils.npu_check_overflow(x)


def test_all_ranks_skip_a_step_together():
    with use_chip("910A"):
        weight = npu([0]).requires_grad_()
        optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.npu.amp.GradScaler(1024)
        scaler.scale((weight.half() * (1000 if rank == 1 else 1)).float()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weight.item(), scaler.get_scale()) == (0, 512)


for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
dist.destroy_process_group()
print(f"rank {rank} finished")
