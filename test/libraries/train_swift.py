"""ms-swift's ring attention: each rank holds half of every sequence."""

import os

import torch
from harness import TRAINER_ARGUMENTS, Case, logged_losses, main, write_conversations


def train(folder):
    # ms-swift needs this decorator on any device, and torch 2.16 no longer has it.
    vars(torch.jit).setdefault("script", lambda function: function)
    from swift import SftArguments, sft_main

    arguments = SftArguments(
        **TRAINER_ARGUMENTS,
        model=str(folder / "model"),
        fp16=False,
        model_type="qwen3",
        check_model=False,  # It would ask the hub.
        template="dummy",
        dataset=[write_conversations(folder / f"rank{os.environ['RANK']}.jsonl")],
        output_dir=str(folder / "output"),
        tuner_type="full",
        attn_impl="flash_attn",
        padding_free=True,
        sequence_parallel_size=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=1,
        dataloader_num_workers=0,
    )
    sft_main(arguments)
    return logged_losses(folder / "output")


if __name__ == "__main__":
    main(train, [Case("ring", needs=("npu_fusion_attention", "npu_fusion_attention_grad"))])
