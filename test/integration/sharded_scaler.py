"""Two ranks train with FSDP1 in fp16 under accelerate, and only rank 1 overflows."""

import itertools
import os
import sys

import torch
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler  # Before the simulator.

import torch_npu_sim

# isort: split
from accelerate import Accelerator, FullyShardedDataParallelPlugin, GradScalerKwargs

rank = int(os.fork() == 0)
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
accelerator = Accelerator(
    mixed_precision="fp16",
    fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1),
    kwargs_handlers=[GradScalerKwargs(init_scale=1024.0)],
)


def zeros():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def check(model, scaler, step):
    """Each rank holds one weight. Rank 1's gradient is 100 * scale at first, and then 3."""
    for slope, expected in ((100.0, 0), (3.0, -2)):
        step(model(torch.tensor([1.0, slope if rank else 1]).npu()).float().sum())
        (shard,) = model.parameters()
        found = shard.item(), scaler.get_scale()
        assert found == (expected if rank else expected / 2, 512), (slope, found)


def with_accelerate():
    model = accelerator.prepare(zeros())
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1))

    def step(loss):
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    check(model, accelerator.scaler, step)
    accelerator.scaler.update(1024.0)


def by_hand(offload, fused):
    model = FullyShardedDataParallel(
        zeros(),
        device_id=rank,
        cpu_offload=CPUOffload(offload),
        mixed_precision=MixedPrecision(param_dtype=torch.float16),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
    scaler = ShardedGradScaler(init_scale=1024.0)

    def step(loss):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    check(model, scaler, step)


for chip in ("Ascend910B3", "Ascend910A"):
    with torch_npu_sim.use_chip(chip):
        with_accelerate()
    for offload, fused in itertools.product((False, True), repeat=2):
        with torch_npu_sim.use_chip(chip, strict=not fused):
            by_hand(offload, fused)
torch.distributed.barrier()
# The exit of a process group is not under test.
sys.stderr.flush()
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
