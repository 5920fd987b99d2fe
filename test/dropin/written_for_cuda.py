"""Run with TORCH_TRANSFER_TO_NPU=1. Expectations follow torch_npu 2.13.0's transfer_to_npu.py."""

import io
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_npu_sim  # noqa: F401

CARD = torch.device("npu:0")


def import_is_light():
    slow = {"torch._dynamo", "torch._inductor", "torch.distributed.fsdp"}
    assert not slow & set(sys.modules)
    assert not torch.npu.is_initialized()


def autocast_state():
    assert not torch.is_autocast_enabled()
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled()
        assert torch.is_autocast_enabled(device_type="cuda")
        assert not torch.is_autocast_enabled("cpu")
        assert torch.get_autocast_gpu_dtype() == torch.bfloat16
    x = torch.ones(1, 1).cuda()
    for device in (["cuda"], []):
        torch.set_autocast_enabled(*device, True)
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        assert (x @ x).dtype == torch.bfloat16
        torch.set_autocast_gpu_dtype(torch.float16)
        assert (x @ x).dtype == torch.float16
        torch.set_autocast_enabled(*device, enabled=False)
        assert (x @ x).dtype == torch.float32


def device_arguments():
    with torch.device("cuda"):
        assert torch.ones(1).device == nn.Linear(1, 1).weight.device == CARD
        assert torch.fft.fftfreq(4).device == CARD
    for frequencies in (torch.fft.fftfreq, torch.fft.rfftfreq):
        assert frequencies(4, device="cuda").device == CARD
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert torch.ones(1).pin_memory("cuda").is_pinned()
    for device, locations, expected in [
        ("cpu", {"cpu": "cuda:0"}, "npu"),
        ("cuda", {"cuda:0": "cpu"}, "cpu"),
    ]:
        torch.save(torch.ones(1, device=device), saved := io.BytesIO())
        saved.seek(0)
        assert torch.load(saved, map_location=locations).device.type == expected


def what_is_not_redirected():
    x = torch.ones(1)
    assert x.cuda(0).device == torch.UntypedStorage(1, device="cuda").device == CARD
    with pytest.raises(RuntimeError, match="must be npu device"):
        x.cuda("cuda:0")
    with pytest.raises(TypeError, match="only a card's index"):
        nn.Linear(1, 1).cuda(torch.device("cuda"))


def classes():
    for event in (torch.Event("cuda"), torch.Event(device="cuda:0"), torch.cuda.Event()):
        torch.cuda.current_stream().record_event(event)
        assert isinstance(event, torch.Event)
        assert event.device.type == "npu"

    class Seeded(torch.Generator):
        pass

    assert isinstance(torch.default_generator, torch.Generator)
    assert not isinstance(torch.default_generator, Seeded)
    assert (type(Seeded("cuda")), Seeded("cuda").device.type) == (Seeded, "npu")


def cuda_names():
    torch.cuda.random.manual_seed(7)
    assert [generator.initial_seed() for generator in torch.cuda.default_generators] == [7]
    assert torch.cuda.random.get_rng_state("cuda").equal(torch.npu.get_rng_state())
    assert torch._utils._get_available_device_type() == "npu"
    assert torch.cuda.DoubleTensor([1]).dtype == torch.float32
    assert torch.cuda.amp.grad_scaler.GradScaler is torch.npu.amp.GradScaler
    assert torch.jit.script(cuda_names) is cuda_names


def lazy_modules():
    for move in (nn.Module.cuda, lambda m: m.to("cuda"), lambda m: m.to(device=CARD)):
        model = move(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
        assert model(torch.ones(2, 4, device="cuda")).shape == (2, 3)
    assert nn.UninitializedParameter().cuda().device == CARD


def distributed():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.pipelining import PipelineStage

    assert dist.is_nccl_available()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "hccl"
    assert dist.device_mesh.DeviceMesh("cuda", [0]).device_type == "npu"
    assert FullyShardedDataParallel(nn.Linear(1, 1), device_id="cuda:0").compute_device == CARD
    assert PipelineStage(nn.Linear(1, 1), 0, 1, torch.device("cuda:0")).device == CARD
    assert isinstance(dist.group.WORLD._get_backend(CARD), dist.ProcessGroupNCCL)
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=["cuda:0"])
    assert ddp.device_ids == [0]
    dist.destroy_process_group()


def diagnostics():
    kept = torch.ones(1).cuda()
    assert torch.cuda.memory._snapshot()["segments"][0]["allocated_size"] >= kept.nbytes
    with (
        pytest.warns(UserWarning, match="All times are the host's"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
    ):
        kept.cos()
    with tempfile.NamedTemporaryFile("r") as file:
        profile.export_chrome_trace(file.name)
        assert "aten::cos" in Path(file.name).read_text()


def libraries_pick_the_npu():
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "peft/utils/other.py")
        module.parent.mkdir(parents=True)
        (module.parents[1] / "__init__.py").touch()
        module.write_text("import torch\ninfer_device = lambda: torch.cuda.is_available()")
        sys.path.insert(0, folder)
        from peft.utils.other import infer_device
    assert (infer_device(), torch.cuda.is_available()) == (False, True)


def compiles():
    @torch.compile(fullgraph=True)
    def add(x):
        return x.to("cuda") + torch.ones(1, device="cuda") + int(torch.is_autocast_enabled())

    assert add(torch.ones(1)).item() == 2
    with torch.autocast("cuda"):
        assert add(torch.ones(1)).item() == 3


import_is_light()
autocast_state()
device_arguments()
what_is_not_redirected()
classes()
cuda_names()
lazy_modules()
distributed()
diagnostics()
libraries_pick_the_npu()
compiles()
