"""The few ops on sparse COO tensors, against the CPU."""

import copy

import pytest
import torch
from torch import nn

from support import assert_near, assert_same


def test_sparse_gradients_train_an_embedding():
    host = nn.Embedding(5, 3, sparse=True)
    models = {"npu": copy.deepcopy(host).npu(), "cpu": host}
    for device, model in models.items():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in ([1, 3, 1], [0, 1]):
            model(torch.tensor(rows, device=device)).square().sum().backward()
        assert model.weight.grad.is_sparse
        optimizer.step()
    assert_near(models["npu"].weight, host.weight)


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2)])
@pytest.mark.parametrize("entries", [0, 9])
def test_conversions_and_sums(shape, entries):
    values = torch.randint(9, (entries, *shape[2:])).float()
    host = torch.sparse_coo_tensor(
        torch.randint(3, (2, entries)), values, shape, check_invariants=True
    )
    device = host.npu()
    assert_same(device.coalesce().indices(), host.coalesce().indices())
    assert_same(device.coalesce().values(), host.coalesce().values())
    assert_same(device.add(device, alpha=2).cpu().to_dense(), 3 * host.to_dense())
    assert_same(device.to_dense().to_sparse(1).values(), host.to_dense().to_sparse(1).values())
    with pytest.raises(RuntimeError, match="same size"):
        torch.ones(2).npu() + device
