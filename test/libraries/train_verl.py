"""verl's SFT trainer on its FSDP engine, which needs no Ray cluster."""

import json
import os

from harness import Case, main, write_conversations
from recipe import LEARNING_RATE, STEPS


def train(folder):
    import hydra
    import pandas
    from verl.trainer import sft_trainer

    data = folder / f"rank{os.environ['RANK']}.parquet"
    pandas.read_json(write_conversations(data.with_suffix(".jsonl")), lines=True).to_parquet(data)
    log = data.with_suffix(".log")
    os.environ["VERL_FILE_LOGGER_PATH"] = str(log)
    overrides = [
        f"model.path={folder / 'model'}",
        f"data.train_files={data}",
        "data.train_batch_size=4",
        "data.num_workers=0",
        f"optim.lr={LEARNING_RATE}",
        "optim.weight_decay=0",
        f"trainer.total_epochs={STEPS}",
        f"trainer.default_local_dir={folder / 'checkpoints'}",
        "trainer.logger=[file]",
    ]
    # These are the steps of its main(), whose parser of arguments fails on Python 3.14.
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("sft_trainer_engine", overrides)
    sft_trainer.auto_set_device(config)
    sft_trainer.run_sft(config)
    lines = log.read_text().splitlines() if log.exists() else []  # Only rank 0 logs.
    return [json.loads(line)["data"]["train/loss"] for line in lines]


KERNELS = ("npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_fusion_attention")

if __name__ == "__main__":
    main(train, [Case("sft", needs=KERNELS)])
