"""Tiny checkpoints with seeded random weights."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

COMMON = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "num_hidden_layers": 2},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24, "head_dim": 8, "norm_topk_prob": True},
    # The first layer is dense, and keys and values differ in width.
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 24,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
    },
    # The first layer has a sliding window, which the tests' sequences outgrow.
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 4, "head_dim": 8, "sliding_window": 6},
}


def save_checkpoint(folder, family, **changes):
    """Returns the model that it saved."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(COMMON | FAMILIES.get(family, {}) | changes))
    model = AutoModelForCausalLM.from_config(config).eval()
    # transformers' own initial weights are so small that the experts would hardly move the logits.
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            tensor.normal_(std=0.2)
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    """Token 7 is the word `w7`, and a chat is its first message."""
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(COMMON["vocab_size"])}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}").save_pretrained(folder)
