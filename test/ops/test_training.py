"""Real modules, optimizers and training tools, against the CPU."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torch_npu_sim
from support import INF, assert_near, assert_same, needs_torch, npu, run_code
from support.opinfo import tensors_in


def packed(module, x):
    sequence = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([5, 4, 2]))
    return nn.utils.rnn.pad_packed_sequence(module(sequence)[0])[0]


def ctc(module, x):
    lengths = torch.tensor([5, 5, 4]), torch.tensor([2, 1, 2])
    targets = torch.tensor([[1, 2], [3, 0], [2, 2]], device=x.device)
    return nn.functional.ctc_loss(module(x).log_softmax(2), targets, *lengths)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nn.LSTM(4, 6, 2, bidirectional=True), None),
        (lambda: nn.LSTM(4, 6, proj_size=3, bias=False), None),
        (lambda: nn.LSTM(4, 6), packed),
        (lambda: nn.GRU(4, 6, 2), None),
        (lambda: nn.GRU(4, 6, bias=False), packed),
        (lambda: nn.RNN(4, 6), None),
        (lambda: nn.LSTMCell(4, 6), lambda module, x: module(x[0])[1]),
        (lambda: nn.GRUCell(4, 6), lambda module, x: module(x[0])),
        (lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.MaxPool1d(2)), None),
        (lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(3, 2, 2)), None),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), None),
        (lambda: nn.Linear(4, 4), ctc),
    ],
)
@pytest.mark.usefixtures("lenient")
def test_modules(make, call):
    host, x = make(), torch.randn(5, 3, 4)
    results = []
    for module, device in ((copy.deepcopy(host).npu(), "npu"), (host, "cpu")):
        outputs = tensors_in((call or nn.Module.__call__)(module, x.to(device)))
        sum(output.sin().sum() for output in outputs).backward()
        results.append((outputs, [p.grad for p in module.parameters()], list(module.buffers())))
    assert_near(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.usefixtures("either_mode", "exact_products")
def test_encoder_fast_path_with_padding():
    host = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = host(x, src_key_padding_mask=padding)
        assert_near(host.npu()(x.npu(), src_key_padding_mask=padding.npu()), expected)


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
@pytest.mark.parametrize("saturate", [False, True])
def test_optimizers(name, form, saturate):
    host = nn.Linear(5, 3)
    models = {"npu": copy.deepcopy(host).npu(), "cpu": host}
    for device, model in models.items():
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **{form: True})
        for _ in range(3):
            with torch_npu_sim.use_chip("A2", saturate=saturate):
                model(torch.ones(2, 5, device=device)).square().sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    assert_near(models["npu"].state_dict(), host.state_dict())


def test_autocast_lists():
    x = torch.ones(2, 2, device="npu")
    half = x.half()
    with torch.autocast("npu"):
        lowered = [x @ x, nn.functional.linear(x, x), torch.einsum("ij,jk", x, x), half + half]
        raised = [half.exp(), half.sum(), half.softmax(0), half.norm(), half.addcmul(half, x)]
        # CUDA's lists have these two, and torch_npu's do not.
        lowered += [nn.functional.interpolate(half[None], 4), half.sum(dtype=torch.float16)]
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)
    assert {t.dtype for t in lowered} == {torch.float16}
    assert {t.dtype for t in raised} == {torch.float32}
    with torch.npu.amp.autocast(dtype=torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout_and_autocast(reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)).npu()
    x = torch.randn(4, 8, device="npu", requires_grad=True)
    grads = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        with torch.autocast("npu"):
            loss = run(x).sum()
        loss.backward()
        grads.append(x.grad)
        x.grad = None
    assert_same(*grads)


def test_tied_weights_survive_moves():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    for device in ("npu", "npu:1", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == torch.device(device).type


def test_data_loader_with_workers():
    loader = DataLoader(TensorDataset(torch.arange(8.0)), 4, num_workers=2, pin_memory=True)
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert [batch.npu(non_blocking=True).sum().item() for batch in batches] == [6, 22]


@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_keep_views(zipped, tmp_path):
    base = torch.arange(6.0, device="npu:1")
    file = tmp_path / "state.pt"
    torch.save([base, base[2:].view(2, 2).t()], file, _use_new_zipfile_serialization=zipped)
    for location, device in ((None, "npu:1"), ("npu", "npu:0"), ({"npu:1": "cpu"}, "cpu")):
        whole, part = torch.load(file, map_location=location, weights_only=zipped)
        whole.neg_()
        assert (str(part.device), part.tolist()) == (device, [[-2, -4], [-3, -5]])
    check = f"assert torch.load({str(file)!r}, 'cpu', weights_only={zipped})[1].sum() == 14"
    run_code(check, prelude="import torch\n")


@pytest.mark.usefixtures("on_910a")
def test_saving_keeps_infinities():
    torch.save(npu([INF]), buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())).item() == INF


def test_profiler():
    x = torch.ones(256, 256, device="npu")
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        product = x @ x
    (mm,) = (event for event in profile.key_averages() if event.key == "aten::mm")
    assert (mm.count, mm.device_memory_usage) == (1, product.nbytes)
    assert mm.cpu_time_total > 0


def extreme(x):
    return x.exp().sqrt(), x.isfinite(), x.isinf(), (x * 6000).max(0).values


# An older compiler splits isfinite into steps, of which abs saturates the Inf.
@pytest.mark.parametrize(
    "chip", [pytest.param("Ascend910A", marks=needs_torch("2.10")), "Ascend950"]
)
def test_compile_gives_eager_results(chip):
    torch.compiler.reset()
    results = []
    with torch_npu_sim.use_chip(chip):
        for function in (extreme, torch.compile(extreme, fullgraph=True)):
            x = npu([12, 1, INF]).requires_grad_()
            outputs = function(x)
            results.append((outputs, torch.autograd.grad(outputs[0].sum(), x)))
    assert_same(*results)


def test_compiled_model_trains():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0).npu()
    x = torch.randn(5, 3, 8, device="npu")
    grads = []
    for run in (model, torch.compile(model)):
        with torch.autocast("npu"):
            loss = run(x).sin().sum()
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_same(*grads)
