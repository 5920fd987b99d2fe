"""The few ops on sparse COO and quantized tensors, against the CPU."""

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


@pytest.mark.filterwarnings("ignore:.*quantized.* deprecated")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantizing(dtype):
    x, scales, zeros = torch.randn(4, 3) * 20, torch.tensor([0.25, 0.5, 2]), torch.tensor([0, 3, 9])
    for quantize in (
        lambda x: torch.quantize_per_tensor(x, 0.125, 10, dtype),
        lambda x: torch.quantize_per_channel(x, scales.to(x.device), zeros.to(x.device), 1, dtype),
    ):
        actual, expected = quantize(x.npu()), quantize(x)
        assert (actual.dtype, actual.device.type) == (dtype, "npu")
        assert_same(actual.int_repr(), expected.int_repr())
        assert_same(actual.dequantize(), expected.dequantize())
