"""Run by torchrun. Ranks that share a batch must match one process that has it all, on the CPU."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(*sys.argv[1:])
torch.manual_seed(0)
batch = torch.randn(8, 5)
share = batch.chunk(dist.get_world_size())[dist.get_rank()].npu()


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def distributed_data_parallel(model):
    return nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def sharded(model):
    fully_shard(model[0])
    return fully_shard(model)


for parallelise, norm in ((distributed_data_parallel, nn.BatchNorm1d), (sharded, nn.LayerNorm)):
    host = nn.Sequential(nn.Linear(5, 7), norm(7), nn.Tanh(), nn.Linear(7, 3))
    model = parallelise(copy.deepcopy(host).npu())
    train(host, batch)
    train(model, share)
    for got, wanted in zip(model.state_dict().values(), host.state_dict().values(), strict=True):
        whole = got.full_tensor() if hasattr(got, "full_tensor") else got
        torch.testing.assert_close(whole.cpu(), wanted)
host = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
split, staged = copy.deepcopy(host).npu(), copy.deepcopy(host).npu()
host(batch).square().mean().backward()
mesh = dist.init_device_mesh("npu", (2,))
parallelize_module(split, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
split(batch.npu()).square().mean().backward()
for got, wanted in zip(split.parameters(), host.parameters(), strict=True):
    torch.testing.assert_close(got.grad.full_tensor().cpu(), wanted.grad)
part = [slice(2), slice(2, None)][dist.get_rank()]
stage = PipelineStage(staged[part], dist.get_rank(), 2, share.device)
schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
schedule.step(batch.npu()) if stage.is_first else schedule.step(target=torch.zeros(8, 3).npu())
for got, wanted in zip(staged[part].parameters(), host[part].parameters(), strict=True):
    torch.testing.assert_close(got.grad.cpu(), wanted.grad)
# A model too large for one card is built without memory, and initialised once it is sharded.
layer = fully_shard(nn.Linear(4, 4, device="meta")).to_empty(device="npu")
layer.reset_parameters()
assert len(layer.weight.full_tensor().unique()) == 16
print(f"rank {dist.get_rank()} finished")
dist.destroy_process_group()
