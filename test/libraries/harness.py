"""Trains with a library on two A2 cards, and compares the losses with those of the CPU in fp32."""

import dataclasses
import ipaddress
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from recipe import LEARNING_RATE, LETTERS, ROWS, STEPS, TOLERANCE, random_model, train_plainly

# The reference's recipe, for libraries that build on transformers' Trainer.
TRAINER_ARGUMENTS = {
    "max_steps": STEPS,
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "weight_decay": 0.0,
    "adam_beta2": 0.999,
    "bf16": True,
    "logging_steps": 1,
    "report_to": "none",
}

QUIET = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray finds its address through an outside host.
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


@dataclasses.dataclass
class Case:
    name: str
    options: dict = dataclasses.field(default_factory=dict)
    needs: tuple = ()  # torch_npu's ops that the library must call.
    family: str = "qwen3"


def write_conversations(path):
    turns = [zip(("user", "assistant"), row, strict=True) for row in ROWS]
    rows = [{"messages": [{"role": role, "content": text} for role, text in t]} for t in turns]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def logged_losses(output):
    if os.environ["RANK"] != "0":
        return None
    state = json.loads(next(output.rglob("trainer_state.json")).read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def _save_model(folder, family):
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    vocabulary = {token: number for number, token in enumerate([*LETTERS, "<eos>", "<pad>"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])),
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template="{% for turn in messages %}{{ turn.content }}"
        "{% if turn.role == 'assistant' %}<eos>{% endif %}{% endfor %}",
    )
    tokenizer.save_pretrained(folder)
    model = random_model(family)
    model.save_pretrained(folder)
    return model


def _stay_on_loopback(event, arguments):
    """An audit hook, in case a library's other version calls home."""
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    try:
        is_local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = False
    if not is_local:
        raise PermissionError(f"The library tried to reach {host}")


def _run_rank(train, cases, root):
    for case in cases:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            losses = train(root / case.name, **case.options)
        ops = {event.name() for event in profile.profiler.kineto_results.events()}
        missing = [op for op in case.needs if f"npu::{op}" not in ops]
        assert not missing, f"{case.name} never called {missing}"
        assert torch.npu.max_memory_allocated(int(os.environ["RANK"])) > 0
        if os.environ["RANK"] == "0":
            (root / case.name / "losses.json").write_text(json.dumps(losses))


def _run_two_ranks(root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = os.environ | {"MASTER_PORT": str(server.getsockname()[1])}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    shared |= dict.fromkeys(["HF_HOME", "MODELSCOPE_CACHE", "TMPDIR"], str(root))
    command = [sys.executable, "-m", "npu_sim_tools", "run", "--soc=A2", "--devices=2"]
    command += [Path(sys.argv[0]).resolve(), *sys.argv[1:]]
    with (root / "log").open("w") as log:
        options = {"cwd": root, "stdout": log, "stderr": log}
        ranks = [
            subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}, **options)
            for rank in "01"
        ]
    # A rank that has failed would leave the other waiting.
    deadline = time.monotonic() + 900
    while (codes := {rank.poll() for rank in ranks}) in ({None}, {None, 0}):
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    for rank in ranks:
        rank.terminate()
        rank.wait()
    if codes != {0}:
        sys.exit(f"{(root / 'log').read_text()}\nThe ranks failed or hung.")


def main(train, cases):
    """`train(folder, **options)` runs on each rank, trains `folder/model`, and gives the losses.

    The program's arguments, if any, name the cases to run.
    """
    os.environ.update(QUIET)
    sys.addaudithook(_stay_on_loopback)
    cases = [case for case in cases if case.name in sys.argv[1:] or not sys.argv[1:]]
    if not cases:
        sys.exit(f"No case is named {sys.argv[1:]}")
    if "RANK" in os.environ:
        _run_rank(train, cases, Path.cwd())
        return
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        models = [_save_model(root / case.name / "model", case.family) for case in cases]
        _run_two_ranks(root)
        for case, model in zip(cases, models, strict=True):
            actual = json.loads((root / case.name / "losses.json").read_text())
            expected = train_plainly(model)
            gaps = [abs(ours - cpus) for ours, cpus in zip(actual, expected, strict=True)]
            print(
                f"{case.name}: the loss goes from {actual[0]:.3f} to {actual[-1]:.3f}, and on the "
                f"CPU from {expected[0]:.3f} to {expected[-1]:.3f}. Largest gap: {max(gaps):.4f}"
            )
            assert all(gap < TOLERANCE for gap in gaps), (actual, expected)
            assert actual[-1] < actual[0] - 1
