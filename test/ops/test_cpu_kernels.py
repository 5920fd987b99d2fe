"""What running on CPU kernels must preserve."""

import pytest
import torch
from torch import nn

import torch_npu_sim
from support import assert_near, assert_same, npu


def test_kernels_see_shared_memory():
    x = torch.arange(6.0, device="npu")
    assert x.add_(x) is x
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].copy_(x[:-1])
    assert x.tolist() == [0, 2, 4, 6, 8, 10]


def test_out_is_resized_and_returned():
    x, out = torch.arange(6.0, device="npu"), torch.zeros(2, device="npu")
    view = out[:1]
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.add(x, 1, out=out) is out
    assert (out.tolist(), view.item()) == ([1, 2, 3, 4, 5, 6], 1)


def test_version_counters():
    x = torch.ones(3, device="npu", requires_grad=True)
    y = x.exp()
    y.detach().mul_(2).clamp_(0, 1).copy_(x.detach())
    assert y._version == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_inference_mode_leaves_no_trace():
    x = torch.ones(3, device="npu")
    with torch.inference_mode():
        assert (x + x).is_inference()
    assert not (x + x).is_inference()


def test_long_lists():
    base = torch.arange(3000.0, device="npu")
    parts = [*base.unbind(), *(part.clone() for part in base[:50])]
    assert_same(torch.stack(parts), torch.cat([base, base[:50]]))


def test_cpu_autocast_does_not_reach_the_device():
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("cpu"):
        assert torch.linalg.matrix_exp(x @ x).dtype == torch.float32


def test_custom_ops():
    kept = []

    @torch.library.custom_op("bridge_test::step", mutates_args=["total"], device_types="cpu")
    def step(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        assert x.is_cpu
        total += x
        kept.extend([x, x * 1000])
        return kept[-1]

    total = npu([1, 1])
    with torch_npu_sim.use_chip("910A"):
        result = step(npu([1, 100]), total)
    assert (result.device.type, result.tolist(), total.tolist()) == ("npu", [1000, 65504], [2, 101])
    # What the kernel kept stays a valid CPU tensor while the device's memory is reused.
    for _ in range(50):
        torch.zeros(2, dtype=torch.float16, device="npu").add_(5)
    result.zero_()
    assert [(t.is_cpu, t[0].item()) for t in kept] == [(True, 1), (True, 1000)]


def test_exception_in_a_kernel_leaves_the_bridge_clean():
    @torch.library.custom_op("bridge_test::fail", mutates_args=[], device_types="cpu")
    def fail(x: torch.Tensor) -> torch.Tensor:
        raise KeyError(torch.empty(2**20).shape)

    x = torch.ones(3, device="npu")
    before = torch.npu.memory_allocated()
    with pytest.raises(KeyError):
        fail(x)
    with pytest.raises(IndexError):
        x.index_select(0, torch.tensor([9]).npu())
    assert torch.npu.memory_allocated() == before
    assert (x + 1).tolist() == [2, 2, 2]
    assert torch.ones(1, requires_grad=True).mul(2).requires_grad


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.eye(2, device="npu").to_sparse_csr(),
        lambda: torch.eye(2).to_sparse().npu().sin(),
        lambda: torch.eye(2).to_sparse_csr().npu(),
        lambda: torch.quantize_per_tensor(torch.ones(2, device="npu"), 0.1, 0, torch.qint8).relu(),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_layouts_are_refused(use):
    with pytest.raises(NotImplementedError, match="only dense"):
        use()


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a @ b,
        lambda a, b: a[:1] @ b,
        lambda a, b: a[:2] @ b.t().contiguous().t(),
        lambda a, b: b.t() @ a[0],
        lambda a, b: torch.addmm(b[0], a, b),
        lambda a, b: b[:24].clone().addmm_(a, b),
        lambda a, b: torch.mm(a, b, out=a.new_empty(0)),
        lambda a, b: torch.baddbmm(b[0], a[None], b[None]),
        lambda a, b: torch.conv1d(a[:, :, None], b.t()[:, :, None]),
    ],
)
def test_half_products_round_once(product):
    # Sums of these are exact in float32, and far from exact if accumulated in float16.
    a, b = torch.randint(0, 8, (24, 1000)).half(), torch.randint(0, 8, (1000, 24)).half()
    assert_same(product(a.npu(), b.npu()), product(a.double(), b.double()).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 2, 7, 8, 23])
@pytest.mark.parametrize("shape", [(132, 496), (1000, 1040), (131, 496), (132, 490)])
def test_decoding_products_round_once(dtype, rows, shape):
    x, weight, bias = (torch.randint(-3, 8, s) for s in ((rows, shape[1]), shape, shape[:1]))
    padded = nn.functional.pad(weight, (3, 2)).to(dtype).npu()[:, 3:-2]
    for extra in ([], [bias]):
        actual = nn.functional.linear(
            x.to(dtype).npu(), padded, *(b.to(dtype).npu() for b in extra)
        )
        assert_same(actual, (x @ weight.T + sum(extra)).to(dtype))


def test_decoding_products_write_to_a_given_tensor():
    x, weight, bias = (torch.randint(-3, 8, s) for s in ((2, 496), (496, 132), (2, 132)))
    left, right, out = x.half().npu(), weight.T.contiguous().half().npu().T, bias.half().npu()
    assert_same(out.addmm_(left, right), (x @ weight + bias).half())
    torch.addmm(bias[0].half().npu(), left, right, out=out)
    assert_same(out, (x @ weight + bias[0]).half())
    assert_same(torch.mm(left, right, out=left.new_empty(0)), (x @ weight).half())
    with pytest.raises(RuntimeError, match="Bad in-place call"):
        out[0].addmm_(left, right)
    with pytest.raises(RuntimeError, match="dtype"):
        torch.mm(left, right, out=out.float())


def test_half_attention_rounds_once():
    host = torch.randn(3, 2, 2, 40, 16).half()
    results = []
    for qkv in (host.npu().requires_grad_(), host.float().requires_grad_()):
        out = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        results.append((out.half(), torch.autograd.grad(out.sum(), qkv)[0].half()))
    assert_same(results[0][0], results[1][0])
    assert_near(results[0][1], results[1][1], atol=4e-3, rtol=1e-3)


def test_kernels_that_misread_an_expanded_tensor_on_the_cpu():
    one = torch.arange(1.0, 40).npu()[:1]
    assert one.expand(2, 5).median(1).values.tolist() == [1, 1]
    assert one.expand(5).nanmedian(0).values.item() == 1
    x = torch.tensor([[[-1.0], [1.0]]]).npu()
    normalised = torch.native_group_norm(x, one.expand(2), None, 1, 2, 1, 1, 1e-12)[0]
    assert normalised.tolist() == x.tolist()
