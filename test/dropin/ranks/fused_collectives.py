"""Run by torchrun on two ranks. Each draws the inputs of both, and computes in float64."""

import os

import pytest
import torch
import torch.distributed as dist
import torch_npu
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from torch_npu_sim import use_chip

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank = dist.get_rank()
HCOM = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
K = 256


def both(*shape, dtype=torch.float16):
    """Small whole numbers, whose sums of products are exact in fp16."""
    return torch.randint(-2, 3, (2, *shape)).to(dtype)


def call(name, *args, **kwargs):
    """Also checks that the shapes on fake tensors are the kernel's."""
    op, mode = getattr(torch_npu, name), FakeTensorMode(shape_env=ShapeEnv())
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.npu, (args, kwargs))
    results = op(*args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
    layouts = tree_map_only(
        torch.Tensor, lambda x: (tuple(x.shape), x.dtype), (results, op(*args, **kwargs))
    )
    assert layouts[0] == layouts[1], layouts
    return results


def same(actual, expected):
    assert actual.tolist() == expected.to(actual.dtype).tolist()


def test_gather_and_scatter():
    x, w = both(4, K), both(K, 3)
    y, gathered = call("npu_all_gather_base_mm", x[rank], w[rank], HCOM, 2)
    same(gathered, x.flatten(0, 1))
    same(y, x.flatten(0, 1).double() @ w[rank].double())
    assert (
        call("npu_all_gather_base_mm", x[rank], w[0], HCOM, 2, gather_output=False)[1].numel() == 0
    )
    total = (x.double() @ w.double()).sum(0)
    same(call("npu_mm_reduce_scatter_base", x[rank], w[rank], HCOM, 2), total.chunk(2)[rank])
    same(call("npu_quant_mm_reduce_scatter", x[rank], w[rank], HCOM, 2)[0], total.chunk(2)[rank])
    same(call("npu_all_gather_quant_mm", x[rank], w[rank], HCOM, 2)[0], y)


def test_int8():
    x, w = both(4, K, dtype=torch.int8), both(K, 3, dtype=torch.int8)
    rows, columns = 2 ** both(4, 1, dtype=torch.float32), torch.tensor([[0.5, 1, 2]])
    scales = {"x1_scale": rows[rank], "x2_scale": columns, "output_dtype": torch.float16}
    y, _ = call("npu_all_gather_base_mm", x[rank], w[0], HCOM, 2, comm_mode="aiv", **scales)
    each = x.double() @ w[0].double() * rows * columns
    same(y, each.flatten(0, 1))
    y = call("npu_mm_reduce_scatter_base", x[rank], w[0], HCOM, 2, comm_mode="aiv", **scales)
    same(y, each.sum(0).chunk(2)[rank])
    scales = {"dequant_scale": columns[0], "pertoken_scale": rows[rank, :, 0]}
    same(call("npu_mm_all_reduce_base", x[rank], w[0], HCOM, **scales), each.sum(0))


def test_all_reduce():
    x, w, bias, addend = both(2, 3, 8), both(8, 5), both(5), both(2, 3, 5)
    y = call("npu_mm_all_reduce_base", x[rank], w[rank], HCOM, bias=bias[rank], x3=addend[rank])
    same(y, sum(x[r].double() @ w[r].double() + bias[r] + addend[r] for r in (0, 1)))
    scale, offset = both(2, 5)[0]
    options = {"antiquant_scale": scale, "antiquant_offset": offset}
    y = call("npu_mm_all_reduce_base", x[rank], w[0].char(), HCOM, **options)
    same(y, x.double().sum(0) @ ((w[0] + offset) * scale).double())


def test_all_to_all():
    x, w, bias = both(4, 8), both(8, 6), both(6)
    y = call("npu_matmul_all_to_all", x[rank], w[rank], HCOM, 2, bias[rank])
    same(y, (x.double() @ w.double() + bias[:, None]).chunk(2, 2)[rank].flatten(0, 1))
    w = both(16, 3)
    y, moved = call("npu_all_to_all_matmul", x[rank], w[rank], HCOM, 2)
    same(moved, torch.cat(list(x.chunk(2, 1)[rank]), 1))
    same(y, moved.cpu().double() @ w[rank].double())


def test_grouped_products_there_and_back():
    counts = torch.tensor([[1, 0, 2, 3], [2, 1, 0, 1]])  # From each rank to each expert.
    x, w, shared = both(6, 4), both(2, 4, 4), both(4, 4)
    parts = [x[r, : counts[r].sum()].split(counts[r].tolist()) for r in (0, 1)]
    sent, received = counts[rank].tolist(), counts.chunk(2, 1)[rank].flatten().tolist()
    y, beside, rows = call(
        "npu_alltoallv_gmm", torch.cat(parts[rank]), w[rank], HCOM, 2, sent, received,
        mm_x=shared[0], mm_weight=shared[1], trans_mm_weight=True, permute_out_flag=True,
    )  # fmt: skip
    same(rows, torch.cat([parts[r][2 * rank + e] for e in (0, 1) for r in (0, 1)]))
    same(beside, shared[0].double() @ shared[1].double().T)
    back, nothing = call("npu_gmm_alltoallv", y, w[rank], HCOM, 2, received, sent)
    experts = w.flatten(0, 1).double()
    same(back, torch.cat([p.double() @ e @ e for p, e in zip(parts[rank], experts, strict=True)]))
    assert nothing is None


def test_dispatch_and_combine():
    tokens = [3, 2]
    x, scales = both(3, 8), both(3, 2, dtype=torch.float32)
    ids = torch.tensor([[[0, 3], [1, 0], [2, 3]], [[3, 1], [2, 0], [0, 1]]], dtype=torch.int32)
    active = torch.tensor([[True, True, False], [True, True, False]])
    own_x, own_ids, own_scales, mask = (t[rank, : tokens[rank]] for t in (x, ids, scales, active))
    group, options = (HCOM, 2, rank, 4), {"global_bs": 6, "x_active_mask": mask}
    mine = [[x[r][(ids[r] == 2 * rank + e).any(1) & active[r]] for r in (0, 1)] for e in (0, 1)]
    sizes = torch.tensor([[len(part) for part in expert] for expert in mine])
    expected = torch.cat([part for expert in mine for part in expert])
    for form in ("", "_v2"):
        rows, _, notes, counts, totals, *_ = call(
            f"npu_moe_distribute_dispatch{form}", own_x, own_ids, *group, **options
        )
        assert len(rows) == 12
        same(rows[: len(expected)], expected)
        same(counts, sizes.sum(1))
        same(totals, sizes.flatten().cumsum(0))
        # Expert e multiplies by e + 1. The unused rows hold anything.
        rows[: len(expected)] *= (torch.arange(1, 3).npu() + 2 * rank).repeat_interleave(counts)[
            :, None
        ]
        rows[len(expected) :] = torch.nan
        y = call(
            f"npu_moe_distribute_combine{form}",
            rows, own_ids, notes, totals, own_scales, *group, **options,
        )  # fmt: skip
        same(y, own_x * ((own_ids + 1) * own_scales * mask[:, None]).sum(1, keepdim=True))
    rows, scale, *_ = call(
        "npu_moe_distribute_dispatch_v2", own_x, own_ids, *group, quant_mode=2, **options
    )
    restored = (rows * scale[:, None]).cpu()[: len(expected)]
    torch.testing.assert_close(restored, expected.float(), rtol=0, atol=1 / 127 + 1e-6)
    with pytest.raises(RuntimeError, match=r"expert_ids must be in \[0, 4\)"):
        call("npu_moe_distribute_dispatch_v2", own_x, own_ids + rank, *group, **options)


def test_mistakes():
    x, w = both(4, K)[0], both(K, 2)[0]
    for message, name, *args in [
        ("no communicator", "npu_all_gather_base_mm", x, w, "nobody", 2),
        ("the group has 2 ranks", "npu_all_gather_base_mm", x, w, HCOM, 4),
        ("world_size should be in", "npu_all_gather_base_mm", x, w, HCOM, 3),
        ("K-axis", "npu_mm_all_reduce_base", x, x, HCOM),
        ("divisible by world_size", "npu_mm_reduce_scatter_base", x[:3], w, HCOM, 2),
        ("256", "npu_mm_reduce_scatter_base", x[:, :8], w[:8], HCOM, 2),
        ("DT_FLOAT,", "npu_mm_reduce_scatter_base", x.float(), w.float(), HCOM, 2),
        ("add up to 3", "npu_alltoallv_gmm", x, w[None], HCOM, 2, [1, 2], [1, 2]),
        ("counts of rows", "npu_gmm_alltoallv", x, w[None], HCOM, 2, [5, -1], [1, 2]),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(name, *args)


with use_chip("A2"):
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            torch.manual_seed(0)
            test()
dist.destroy_process_group()
print(f"rank {rank} finished")
