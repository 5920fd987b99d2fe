"""Tiny random models, made-up rows, and the plain loop that is the reference for any library."""

import string

import torch

STEPS, LEARNING_RATE = 10, 3e-3
TOLERANCE = 0.03  # Of a loss that starts near 3.4.
LETTERS = string.ascii_lowercase
EOS = len(LETTERS)
ROWS = [(LETTERS[i : i + 4], LETTERS[i + 4 : i + 15][::-1]) for i in (0, 3, 7, 11)]

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,  # Two ranks cannot split it, so ms-swift takes the ring.
    "head_dim": 32,
    "eos_token_id": EOS,
}
_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MOE_FAMILIES = {
    "qwen3_moe": {**_ROUTING, "num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        **_ROUTING,
        **dict.fromkeys(["head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim"], 16),
        **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim"], 16),
        "num_key_value_heads": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "qwen3_next": {
        **_ROUTING,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
    },
}


def random_model(family):
    import transformers

    config = transformers.AutoConfig.for_model(family, **_SIZES | MOE_FAMILIES.get(family, {}))
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch():
    """Token ids, and labels that leave out the prompt. Every step takes the same."""
    tokens = torch.tensor([[*map(LETTERS.index, prompt + answer), EOS] for prompt, answer in ROWS])
    return tokens, tokens.masked_fill(torch.arange(tokens.shape[1]) < len(ROWS[0][0]), -100)


def train_plainly(model, steps=STEPS):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    tokens, labels = (each.to(model.device) for each in batch())
    losses = []
    for _ in range(steps):
        loss = model(tokens, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
