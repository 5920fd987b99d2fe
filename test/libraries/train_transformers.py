"""transformers' Trainer: five families of MoE under DDP in bf16, and FSDP1 in fp16."""

from harness import TRAINER_ARGUMENTS, Case, main
from recipe import MOE_FAMILIES, batch


def train(folder, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder / "output",
        per_device_train_batch_size=2,
        save_strategy="no",
        **TRAINER_ARGUMENTS | options,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    rows = [{"input_ids": row, "labels": labels} for row, labels in zip(*batch(), strict=True)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    wrapper = "FullyShardedDataParallel" if "fsdp" in options else "DistributedDataParallel"
    assert type(trainer.model_wrapped).__name__ == wrapper
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


FSDP = {
    "bf16": False,
    "fp16": True,
    "fsdp": True,
    "fsdp_config": {"version": 1},
    "optim": "adamw_torch",  # torch_npu's scaler cannot step the default, which is fused.
}

if __name__ == "__main__":
    main(train, [*(Case(name, family=name) for name in MOE_FAMILIES), Case("fsdp1-fp16", FSDP)])
