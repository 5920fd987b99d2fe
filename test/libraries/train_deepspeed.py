"""ZeRO stages 2 and 3, with DeepSpeed's fused Adam, loss scaler and checkpoints."""

from harness import Case, main
from recipe import LEARNING_RATE, STEPS, batch


def train(folder, stage, precision):
    import deepspeed
    import torch.distributed as dist
    import transformers

    scaling = {"initial_scale_power": 8} if precision == "fp16" else {}
    config = {
        "train_batch_size": 4,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 100,
        },
        precision: {"enabled": True, **scaling},
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model").train()
    engine, *_ = deepspeed.initialize(model=model, config=config)
    assert (engine.device.type, dist.get_backend()) == ("npu", "hccl")
    tokens, labels = (each.chunk(2)[dist.get_rank()].to(engine.device) for each in batch())
    losses = []
    for step in range(STEPS):
        if step == STEPS // 2:
            engine.save_checkpoint(folder / "checkpoint")
            engine.load_checkpoint(folder / "checkpoint")
        loss = engine(tokens, labels=labels).loss
        engine.backward(loss)
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / 2)
    return losses


CASES = [
    Case(f"zero{stage}-{name}", {"stage": stage, "precision": name})
    for stage in (2, 3)
    for name in ("bf16", "fp16")
]

if __name__ == "__main__":
    main(train, CASES)
