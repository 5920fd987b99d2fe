"""Every collective, blocking and asynchronous, on several ranks. Each knows all the inputs."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

from torch_npu_sim import trace, use_chip

WORLD, rank = 3, 0
while rank + 1 < WORLD and os.fork() == 0:
    rank += 1
os.environ["GROUP_RANK"] = str(rank % int(sys.argv[2]))  # The node, which picks the transport.
torch.set_num_threads(1)
torch.npu.set_device(rank)
dist.init_process_group("hccl", sys.argv[1], rank=rank, world_size=WORLD)
following, preceding = (rank + 1) % WORLD, (rank - 1) % WORLD
REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "PRODUCT": torch.prod}


def calls(inputs):
    """Yields (start, output, expected). inputs[sender, receiver] is a row."""
    own, row = inputs[rank], inputs[:, 0]

    def empty(like):
        return torch.full_like(like, -1).npu()

    def reductions(op, total):
        yield lambda **k: dist.all_reduce(x, op, **k), (x := own.npu()), total
        left = own / WORLD if op == dist.ReduceOp.AVG else own  # torch_npu divides on every rank.
        yield lambda **k: dist.reduce(x, 1, op, **k), (x := own.npu()), total if rank == 1 else left
        x = empty(own[0])
        yield lambda **k: dist.reduce_scatter(x, list(own.npu()), op, **k), x, total[rank]
        x = empty(own[0])
        yield lambda **k: dist.reduce_scatter_tensor(x, own.npu().view(-1), op, **k), x, total[rank]

    for name, reduce in REDUCTIONS.items():
        yield from reductions(getattr(dist.ReduceOp, name), reduce(inputs, 0))
    yield lambda **k: dist.broadcast(x, 2, **k), (x := own.npu()), inputs[2]
    yield lambda **k: dist.all_gather(list(x), own[0].npu(), **k), (x := empty(own)), row
    yield lambda **k: dist.all_gather_into_tensor(x, own[:1].npu(), **k), (x := empty(own)), row
    x, gathered = empty(own), row if rank == 0 else empty(own).cpu()
    yield lambda **k: dist.gather(own[0].npu(), None if rank else list(x), **k), x, gathered
    x = empty(own[0])
    yield lambda **k: dist.scatter(x, None if rank else list(own.npu()), **k), x, inputs[0, rank]
    yield lambda **k: dist.all_to_all_single(x, own.npu(), **k), (x := empty(own)), inputs[:, rank]
    x = empty(own)
    yield lambda **k: dist.all_to_all(list(x), list(own.npu()), **k), x, inputs[:, rank]

    def ring(async_op=False):
        dist.isend(own.npu(), following)
        return (dist.irecv if async_op else dist.recv)(x, preceding)

    yield ring, (x := empty(own)), inputs[preceding]


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def test_every_way_to_wait_gives_the_same_result():
    for seed, size in enumerate((1, 37, 600, 20001)):
        generator = torch.Generator().manual_seed(seed)
        inputs = torch.randint(-4, 5, (WORLD, WORLD, size), generator=generator).float() * 3
        for finish in (None, lambda work: work.wait(), lambda _: torch.npu.synchronize(), poll):
            for start, output, expected in calls(inputs):
                finish(start(async_op=True)) if finish else start()
                assert torch.equal(output.cpu(), expected)


def test_a_synchronise_saturates():
    with use_chip("910A"):
        x = torch.full((50000,), 30000.0).half().npu()
        dist.all_reduce(x, async_op=True)
        torch.npu.synchronize()
        assert (x.unique().tolist(), torch.npu.get_npu_overflow_flag()) == ([65504], True)


def test_another_ranks_infinity_is_no_overflow():
    for op in (dist.ReduceOp.MAX, dist.ReduceOp.SUM):
        with trace() as traced:
            dist.all_reduce(x := torch.tensor([torch.inf if rank == 1 else 1.0]).npu(), op)
        assert (x.item(), traced.findings) == (torch.inf, [])


def test_ranks_that_disagree_get_an_error_and_can_go_on():
    odd = rank == 2
    for x, words in (
        (torch.ones(3 if odd else 4), "3 Float elements"),
        (torch.ones(30 if odd else 40000), "of 40000"),
        (torch.ones(4, dtype=torch.int32 if odd else torch.float32), "4 Int elements"),
    ):
        with pytest.raises(RuntimeError, match=f"mismatch.*{words}"):
            dist.all_reduce(x.npu())
    x = torch.ones(4).npu()
    with pytest.raises(RuntimeError, match=r"mismatch.*barrier"):
        dist.barrier() if odd else dist.all_reduce(x)
    dist.all_reduce(x[: 3 if odd else 4], async_op=True)
    with pytest.raises(RuntimeError, match="mismatch"):
        torch.npu.synchronize()
    dist.all_reduce(x)
    assert x.tolist() == [WORLD] * 4


def test_strided_tensors_are_refused():
    x = torch.ones(2, 3).npu().t()
    for call in (
        dist.all_reduce,
        lambda x: dist.broadcast(x, 0),
        lambda x: dist.send(x, following),
    ):
        with pytest.raises(RuntimeError, match="Tensors must be contiguous"):
            call(x)


def test_ranks_with_their_own_seeds_draw_independently():
    torch.manual_seed(rank)
    draws = torch.empty(WORLD, 2, 4000, device="npu")
    own = torch.stack([torch.randn(4000, device="npu"), torch.randn(4000).npu()])
    dist.all_gather_into_tensor(draws, own[None])
    assert (draws.cpu().flatten(0, 1).corrcoef() - torch.eye(2 * WORLD)).abs().max() < 0.08


for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
dist.destroy_process_group()
if rank + 1 < WORLD:
    assert os.wait()[1] == 0
print("finished")
