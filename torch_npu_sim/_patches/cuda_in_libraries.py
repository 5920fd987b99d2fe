"""Under `transfer_to_npu`, these libraries still learn that CUDA is absent, and so pick the npu."""

import functools
from types import ModuleType
from typing import Any

import torch

from torch_npu_sim._patches.on_import import on_import

_has_real_cuda = torch.cuda.is_available

# The functions that torch_npu excepts, less those in the libraries' own test scripts.
_FUNCTIONS = {
    "accelerate.commands.config.default": "write_basic_config",
    "accelerate.commands.env": "env_command",
    "accelerate.launchers": "notebook_launcher",
    "accelerate.state": "PartialState._prepare_backend",
    "accelerate.utils.bnb": "get_quantized_model_device_map load_and_quantize_model",
    "accelerate.utils.environment": "override_numa_affinity",
    "accelerate.utils.imports": "is_cuda_available",
    "accelerate.utils.megatron_lm": "initialize",
    "accelerate.utils.modeling": "get_max_memory",
    "peft.utils.other": "infer_device",
    "transformers.trainer": "Trainer._load_rng_state Trainer._save_rng_state",
    "transformers.trainer_utils": "TrainerMemoryTracker.start",
    "transformers.training_args": "TrainingArguments.__post_init__",
    "transformers.utils.import_utils": """
        is_bitsandbytes_available is_causal_conv1d_available is_flash_attn_2_available
        is_mamba_ssm_available is_torch_bf16_gpu_available is_torch_cuda_available
        is_torch_tf32_available""",
    "trl.import_utils": "is_bitsandbytes_available",
    "trl.trainer.utils": "get_kbit_device_map",
}


def _seeing_real_cuda(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        redirected, torch.cuda.is_available = torch.cuda.is_available, _has_real_cuda
        try:
            return function(*args, **kwargs)
        finally:
            torch.cuda.is_available = redirected

    return call


def _wrap_functions(module: ModuleType) -> None:
    for path in _FUNCTIONS[module.__name__].split():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if function := getattr(owner, name, None):  # Another version may lack it.
            setattr(owner, name, _seeing_real_cuda(function))


def patch() -> None:
    for module in _FUNCTIONS:
        on_import(module, _wrap_functions)
