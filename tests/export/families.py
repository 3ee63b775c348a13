"""Every MoE family of the installed transformers, each as a tiny checkpoint with seeded random weights."""

import itertools
import re
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name

_WRITERS = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM)
_EXPERTS_CLASS = re.compile(r"^class \w*(Expert|MoE|Moe|MOE)\w*\(nn\.Module", re.MULTILINE)
SIZES = {
    "hidden_size d_model out_hidden_size text_hidden_size adapter_in_dim adapter_out_dim adapter_input_size": 32,
    "intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size dense_intermediate_size": 24,
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": 16,
    "intermediate_size_mlp prefix_dense_intermediate_size share_expert_dim": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts": 2,
    "n_group num_expert_group topk_group zero_expert_num n_groups": 2,
    "num_attention_heads num_heads n_heads linear_num_value_heads linear_num_heads swa_num_attention_heads": 4,
    "encoder_attention_heads": 4,
    "num_key_value_heads kv_n_heads linear_num_key_heads swa_num_key_value_heads index_num_heads": 2,
    "index_n_heads": 16,  # with few, scores tie at 0, and the choice among them is open
    "head_dim global_head_dim swa_head_dim kv_channels v_head_dim swa_v_head_dim index_head_dim": 16,
    "linear_key_head_dim linear_value_head_dim linear_head_dim qk_nope_head_dim qk_rope_head_dim": 8,
    "q_lora_rank kv_lora_rank o_lora_rank": 16,
    "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_d_state ssm_state_size": 8,
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 64,
    "sliding_window attention_chunk_size index_topk": 6,
    "depth encoder_layers num_layers n_layers": 1,
    "first_k_dense_replace num_dense_layers moe_layer_start_index hidden_size_per_layer_input": 0,
    "pad_token_id bos_token_id eos_token_id": 0,
}
_DERIVED = ("model_type", "qk_head_dim", "per_layer_config")
_TINY = {name: value for names, value in SIZES.items() for name in names.split()}
# What a family's text decoder needs besides.
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_ROUTED = {"num_experts_per_tok": 2}
CHANGES = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_ocr2": _ROUTED | {"mlp_layer_types": ["sparse"]},
    "deepseek_v2": _ROUTED,
    "diffusion_gemma": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": _ROUTED | {"n_routed_experts": 8, "n_shared_experts": 1},
    "ernie4_5_vl_moe": {"rope_parameters": _MROPE, "moe_intermediate_size": [24, 16]},
    "flint": {"mlp_only_layers": []},
    "gemma4": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
    "glm4v_moe": {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}, "partial_rotary_factor": 1.0},
    "glm5_next": {"index_kpool": 2, "qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_moe": {"head_dim": 8},
    "hy_v4_vl": {"rope_parameters": _MROPE},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "mlp_only_layers": []},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "mistral4": {"head_dim": 16},
    "mistral_large4": {"kv_source_layers": None},
    "qwen4_exp": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
    | {"indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 6},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_families():
    sources = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    folders = (source.parent.name for source in sources if _EXPERTS_CLASS.search(source.read_text()))
    types = sorted(transformers.CONFIG_MAPPING.keys(), key=lambda family: (family.endswith("_text"), len(family)))
    # A folder may hold several types. The shortest name that writes text is the whole model's.
    ranked = sorted(
        types, key=lambda family: not any(family in auto._model_mapping._model_mapping for auto in _WRITERS)
    )
    by_folder = {model_type_to_module_name(family): family for family in reversed(ranked)}
    by_folder |= {family: family for family in types}
    return [by_folder[folder] for folder in dict.fromkeys(folders)]


def tiny_config(family, **changes):
    default = AutoConfig.for_model(family)
    return type(default)(**_shrunk(default, default.get_text_config(), CHANGES.get(family, {}) | changes))


def _shrunk(config, text, changes):
    settings = {name: value for name, value in config.to_dict().items() if name not in _DERIVED}
    layers = settings.get("num_hidden_layers")
    by_layer = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == layers}
    kept = _covering(by_layer, layers) if config is text and by_layer else [0]
    settings |= {name: [values[layer] for layer in kept] for name, values in by_layer.items()}
    settings |= {name: _TINY[name] for name, value in settings.items() if name in _TINY and type(value) is int}
    if "enable_audio_output" in settings:
        settings["enable_audio_output"] = False
    if layers:
        settings["num_hidden_layers"] = len(kept)
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        if "head_dim" in settings:
            settings["head_dim"] = _TINY["qk_rope_head_dim"]
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part, text, changes) | {"model_type": part.model_type}
    return settings | changes if config is text else settings


def _covering(by_layer, layers):
    """The fewest layers that show every kind of layer, but for those without experts."""
    kinds = [{(name, row[at]) for name, row in by_layer.items() if "type" in name} for at in range(layers)]
    wanted = {kind for kind in set().union(*kinds) if kind[1] not in ("dense", "mlp")}
    choices = (choice for count in range(1, layers + 1) for choice in itertools.combinations(range(layers), count))
    return next(choice for choice in choices if wanted <= set().union(*(kinds[at] for at in choice)))


def save_family(folder, family, **changes):
    """Returns the model as transformers loads it. A family without a head gets only its configuration."""
    torch.manual_seed(0)
    default = AutoConfig.for_model(family)
    auto_class = next((auto for auto in _WRITERS if type(default) in auto._model_mapping), None)
    if auto_class is None:
        return default.save_pretrained(folder)
    config = tiny_config(family, **changes)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    assert size < 1e8, f"{size} parameters are not tiny"
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    # transformers' own initial weights are so small that the experts would hardly move the logits.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.1) if "norm" in name else tensor.normal_(std=0.2)
    model.save_pretrained(folder)
    return auto_class.from_pretrained(folder, use_kernels=False)
