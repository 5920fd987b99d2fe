"""Sums a number over the cards. docs/distributed.md shows how to launch it."""

import os

import torch
import torch.distributed as dist

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
total = torch.tensor(dist.get_rank() + 1.0, device="npu")
dist.all_reduce(total)
if dist.get_rank() == 0:
    print(total.item())
dist.destroy_process_group()
