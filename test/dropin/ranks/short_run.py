"""Pairs of ranks that end right after one DDP backward. Prints every exit status."""

import os
import sys
import tempfile

import torch
import torch._dynamo  # DDP imports it, which would be most of each run.
import torch.distributed as dist

import torch_npu_sim  # noqa: F401

statuses = []
for _ in range(int(sys.argv[1])):
    folder = tempfile.mkdtemp(dir=sys.argv[2])
    for rank in range(2):
        if os.fork() == 0:
            torch.npu.set_device(rank)
            dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).npu())
            model(torch.ones(2, 4).npu()).sum().backward()
            dist.destroy_process_group()
            sys.exit()
    statuses += [os.wait()[1] for _ in range(2)]
print(statuses)
