"""torch_npu's fused ops on DTensors must match the same call on whole tensors, on two ranks."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torch_npu_sim  # noqa: F401

rank = int(os.fork() == 0)
torch.set_num_threads(1)
torch.npu.set_device(rank)
dist.init_process_group("hccl", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
mesh = dist.init_device_mesh("npu", (2,))
torch.manual_seed(0)
ops = torch.ops.npu


def check(op, shapes, kept, differentiable=True):
    """Shards the first operand along each dimension in turn. Those in `kept` stay sharded."""
    whole = [torch.randn(shape).npu().requires_grad_(differentiable) for shape in shapes]
    expected = op(*whole)
    for dim in range(whole[0].dim()):
        first = distribute_tensor(whole[0], mesh, [Shard(dim)])
        parts = [first, *(distribute_tensor(x, mesh) for x in whole[1:])]
        actual = op(*parts)
        assert actual.placements == (Shard(dim) if dim in kept else Replicate(),), (shapes, dim)
        torch.testing.assert_close(actual.full_tensor(), expected)
        if differentiable:
            weights = torch.randn_like(expected)
            wanted = torch.autograd.grad(expected, whole, weights, retain_graph=True)
            grads = torch.autograd.grad(actual.full_tensor(), parts, weights)
            torch.testing.assert_close([grad.full_tensor() for grad in grads], wanted)


def attention(layout, mask=None):
    return lambda *qkv: ops.npu_fusion_attention(*qkv, 4, layout, atten_mask=mask, scale=0.3)[0]


check(lambda *a: ops.npu_rms_norm(*a)[0], [(2, 3, 8), (8,)], kept={0})
check(lambda *a: ops.npu_add_rms_norm(*a)[0], [(2, 4, 8), (2, 4, 8), (4, 8)], {0}, False)
check(lambda x: ops.npu_swiglu(x, 1), [(2, 4, 8)], kept={0, 2})
check(ops.npu_rotary_mul, [(2, 4, 2, 32), (1, 4, 1, 32), (1, 4, 1, 32)], kept={0, 1, 2})
mask = (torch.rand(2, 4, 6, 6) < 0.5).triu(1).npu()
check(attention("BNSD", mask), [(2, 4, 6, 16), (2, 2, 6, 16), (2, 2, 6, 16)], kept={0, 1})
check(attention("BSND", mask[0, 0]), [(2, 6, 4, 16), (2, 6, 1, 16), (2, 6, 1, 16)], kept={0})
check(attention("SBH"), [(6, 2, 64)] * 3, kept={1})
with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor.*gamma"):
    ops.npu_rms_norm(distribute_tensor(torch.ones(2, 8).npu(), mesh), torch.ones(8).npu())
dist.destroy_process_group()
if rank == 0:
    assert os.wait()[1] == 0
print("finished")
