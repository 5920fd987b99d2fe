"""LlamaFactory's full fine-tuning with its NPU kernels, of a dense model and of an MoE."""

import json
import os

from harness import TRAINER_ARGUMENTS, Case, logged_losses, main, write_conversations


def train(folder):
    # It asks for a release of datasets that fails on Python 3.14.
    os.environ["DISABLE_VERSION_CHECK"] = "1"
    from llamafactory.train.tuner import run_exp

    data = folder / f"data{os.environ['RANK']}"
    data.mkdir()
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user"}
    dataset = {
        "file_name": write_conversations(data / "rows.jsonl"),
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": {**tags, "assistant_tag": "assistant"},
    }
    (data / "dataset_info.json").write_text(json.dumps({"rows": dataset}))
    run_exp(
        {
            **TRAINER_ARGUMENTS,
            "model_name_or_path": str(folder / "model"),
            "output_dir": str(folder / "output"),
            "dataset_dir": str(data),
            "dataset": "rows",
            "do_train": True,
            "stage": "sft",
            "finetuning_type": "full",
            "use_v1_kernels": True,
            "per_device_train_batch_size": 2,
        }
    )
    return logged_losses(folder / "output")


KERNELS = ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu")
MOE_KERNELS = ("npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute")

if __name__ == "__main__":
    main(
        train,
        [Case("full", needs=KERNELS), Case("moe", needs=KERNELS + MOE_KERNELS, family="qwen3_moe")],
    )
