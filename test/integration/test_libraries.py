"""Libraries from PyPI, unpatched, on the device."""

import copy
import importlib.util
import socket
from pathlib import Path

import pytest
import torch
from libraries.recipe import MOE_FAMILIES, random_model, train_plainly

from support import assert_near, assert_same, npu_sim, run, write
from torch_npu_sim import trace, use_chip

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def llama(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config)


def counting(rows=16):
    return (torch.arange(rows)[:, None] + torch.arange(8)) % 32


def test_pretrained_model_generates_the_cpus_tokens(transformers):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"needs a model hub: {error}")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    expected = model.generate(prompt, max_new_tokens=20, do_sample=False)
    assert_same(model.npu().generate(prompt.npu(), max_new_tokens=20, do_sample=False), expected)


@pytest.mark.parametrize(("chip", "precision"), [("910A", "fp16"), ("A2", "fp16"), ("A2", "bf16")])
def test_trainer_fine_tunes_and_resumes(transformers, llama, chip, precision, tmp_path):
    def train(model, **resume):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            max_steps=20,
            save_steps=10,
            logging_steps=5,
            report_to=[],
            **{precision: True},
        )
        data = [{"input_ids": row, "labels": row} for row in counting()]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(**resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    twin = copy.deepcopy(llama)
    with use_chip(chip), trace() as t:
        losses = train(llama)
        train(twin, resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    assert (llama.device.type, t.findings) == ("npu", [])
    assert losses[-1] < losses[0] / 2
    assert_same(twin.state_dict(), llama.state_dict())


@pytest.mark.parametrize("padded", [False, True])
def test_flash_attention_matches_eager(transformers, llama, padded, tmp_path):
    """huggingface/transformers#39166."""
    assert importlib.util.find_spec("flash_attn") is None
    llama.save_pretrained(tmp_path)
    tokens = counting(2).npu()
    mask = (torch.arange(8) >= torch.tensor([[0], [3 * padded]])).npu()
    results = []
    for attention in ("flash_attention_2", "eager"):
        options = {"attn_implementation": attention, "dtype": torch.float16, "device_map": "npu:0"}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        logits = model(tokens, attention_mask=mask.long()).logits[mask]
        logits.float().square().sum().backward()
        results.append((logits, model.model.layers[0].self_attn.v_proj.weight.grad))
    assert_near(*results, atol=5e-3, rtol=2e-2)


@pytest.mark.usefixtures("transformers", "exact_products")
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_mixtures_of_experts_train_as_on_the_cpu(family):
    with use_chip("A2"):
        losses = train_plainly(random_model(family).npu(), steps=3)
    assert losses == pytest.approx(train_plainly(random_model(family), steps=3), abs=1e-3)
    assert losses[-1] < losses[0] - 0.2


def test_lora_matches_the_cpu(llama):
    peft = pytest.importorskip("peft")
    host = peft.get_peft_model(llama, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    merged = []
    for model in (copy.deepcopy(host).npu(), host):
        optimizer, tokens = torch.optim.SGD(model.parameters(), lr=1), counting().to(model.device)
        for _ in range(3):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        merged.append(model.merge_and_unload().state_dict())
    assert_near(*merged)


def test_safetensors_loads_straight_to_the_card(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    weights = {"weight": torch.randn(3, 4).bfloat16().npu()}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    loaded = safetensors.load_file(tmp_path / "model.safetensors", device="npu:0")
    assert loaded["weight"].device == torch.device("npu:0")
    assert_same(loaded, weights)


@pytest.mark.usefixtures("exact_products")
def test_diffusers_pipeline_matches_the_cpu():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    options = {"num_inference_steps": 3, "output_type": "np"}
    images = [
        pipeline.to(device)(generator=torch.Generator().manual_seed(0), **options).images
        for device in ("cpu", "npu")
    ]
    assert pipeline.device.type == "npu"
    assert_near(*images, atol=1e-4, rtol=0)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_fsdp_in_fp16_skips_an_overflow_on_every_rank(port):
    pytest.importorskip("accelerate")
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    run(Path(__file__).with_name("sharded_scaler.py"), env={**loopback, "NPU_SIM_DEVICES": "2"})


def test_accelerate_with_two_processes(port, tmp_path):
    pytest.importorskip("accelerate")
    script = write(
        tmp_path / "train.py",
        """
        import torch
        from accelerate import Accelerator

        accelerator = Accelerator()
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        loader = torch.utils.data.DataLoader(torch.arange(4.0)[:, None], batch_size=2)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=1), loader
        )
        for batch in loader:
            accelerator.backward(model(batch).mean())
            optimizer.step()
        weights = accelerator.gather(model.module.weight.detach().flatten())
        accelerator.print(accelerator.distributed_type.value, weights.device, weights.tolist())
        accelerator.end_training()
        """,
    )
    launch = [
        "-m",
        "accelerate.commands.launch",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    done = npu_sim("run", "--devices=2", *launch, script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "MULTI_NPU npu:0 [-1.5, -1.5]" in done.stdout
