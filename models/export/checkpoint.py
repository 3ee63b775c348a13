"""Loads a Hugging Face checkpoint, and refuses those that the recipe cannot export before reading their weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.utils.hub import has_file

from moe_fuse.errors import MoeFuseError
from moe_fuse.models.export.options import ExportDType

_TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_KEY_VALUE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# The formats in which GPT-OSS and DeepSeek-V3 are published. transformers widens them while loading.
_WIDENED_FORMATS = ("mxfp4", "fp8")
_EXPORT_IT_YOURSELF = "export it to ONNX yourself, then run moe-fuse on the file"


def load_model(name: str, dtype: ExportDType) -> PreTrainedModel:
    """`name` is a folder or a name on the Hugging Face Hub. Code that comes with a checkpoint is never run."""
    config = _load_config(name)
    _require_supported(name, config)
    _widen_quantised(name, config)
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=_TORCH_DTYPES[dtype], trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # every weight format has errors of its own
        raise MoeFuseError(f"cannot load the weights of {name}: {root_cause(error)}; download them again") from error
    model: PreTrainedModel = loaded[0]
    # transformers would fill these with random numbers.
    if missing := sorted(loaded[1]["missing_keys"]):
        raise MoeFuseError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}; download it again")
    return model


def copy_tokenizer(name: str, folder: Path) -> None:
    """Does nothing for a checkpoint without one."""
    try:
        if has_file(name, "tokenizer_config.json"):
            AutoTokenizer.from_pretrained(name, trust_remote_code=False).save_pretrained(folder)
    except (ImportError, OSError, ValueError) as error:
        raise MoeFuseError(
            f"cannot load the tokenizer of {name}: {root_cause(error)}; export a copy without tokenizer_config.json"
        ) from error


def attention_window(config: PreTrainedConfig) -> int:
    """The longest sliding window of any layer; 0 when there is none."""
    _, settings = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    return max(int(layer.get("sliding_window") or 0) for layer in settings)


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error: PyTorch and transformers wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _load_config(name: str) -> PreTrainedConfig:
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise MoeFuseError(f"there is no folder {name}; give a checkpoint's folder, or its name on the Hub")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub client, JSON and each model's validation all have errors of their own
        raise MoeFuseError(
            f"cannot read the checkpoint {name}: {root_cause(error)}; "
            "give a folder with a config.json, or a name on the Hub, of a model that transformers implements"
        ) from error
    return config


def _require_supported(name: str, config: PreTrainedConfig) -> None:
    kind = f"{name} is a {config.model_type} model"
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise MoeFuseError(f"{kind}, and only decoders of text can be exported here; {_EXPORT_IT_YOURSELF}")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    parts = (f"{path} {type(module).__name__}".lower() for path, module in skeleton.named_modules())
    if not any("expert" in part for part in parts):
        raise MoeFuseError(f"{kind} without experts, so there is nothing to fuse; use transformers' exporter directly")
    layer_types, _ = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if others := sorted(set(layer_types) - _KEY_VALUE_LAYERS):
        raise MoeFuseError(f"{kind}, whose {others[0]} layers need more than a KV cache; {_EXPORT_IT_YOURSELF}")


def _widen_quantised(name: str, config: PreTrainedConfig) -> None:
    if quantisation := getattr(config, "quantization_config", None):
        if (method := quantisation.get("quant_method")) not in _WIDENED_FORMATS:
            raise MoeFuseError(f"{name} is quantised with {method}; export the unquantised checkpoint with --weights")
        quantisation["dequantize"] = True
