"""Opens a Hugging Face checkpoint, and refuses those that the recipe cannot export before reading their weights."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.utils.hub import has_file

from moe_fuse.errors import MoeFuseError
from moe_fuse.models.export.options import ExportDType
from moe_fuse.models.export.shards import deferred_loading

EXPORT_IT_YOURSELF = "export it to ONNX another way, then run moe-fuse on the file"
_TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_WRITERS_OF_TEXT: tuple[Any, ...] = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM)
# The formats in which GPT-OSS and DeepSeek-V3 are published.
_READABLE_FORMATS = ("mxfp4", "fp8")


def outline_model(name: str, dtype: ExportDType) -> PreTrainedModel:
    """The text decoder from its configuration alone. Every weight reads as 0, and takes no memory."""
    config = _load_config(name)
    auto_class = _auto_class(name, config)
    if _quantisation(name, config):
        del config.quantization_config
    try:
        with init_empty_weights(include_buffers=False):
            model = auto_class.from_config(config, dtype=_TORCH_DTYPES[dtype], trust_remote_code=False)
    except Exception as error:  # a model's own code runs here, and may raise anything
        raise MoeFuseError(f"transformers cannot build {name}: {root_cause(error)}; check its config.json") from error
    plan = model._get_dtype_plan(_TORCH_DTYPES[dtype])
    for path, parameter in list(model.named_parameters(remove_duplicate=False)):
        kind = next((plan[part] for part in plan if re.search(part.replace("*", ".*"), path)), parameter.dtype)
        zeros = torch.nn.Parameter(torch.zeros((), dtype=kind).expand(parameter.shape), requires_grad=False)
        owner, _, attribute = path.rpartition(".")
        setattr(model.get_submodule(owner), attribute, zeros)
    model.tie_weights()
    decoder = _text_decoder(model.eval())
    if not isinstance(decoder, GenerationMixin):
        raise MoeFuseError(
            f"{name} is a {config.model_type} model, which does not write its text a token at a time; "
            f"{EXPORT_IT_YOURSELF}"
        )
    parts = (f"{path} {type(module).__name__}".lower() for path, module in decoder.named_modules())
    if not any("expert" in part or part.endswith("moe") for part in parts):
        raise MoeFuseError(
            f"{name} is a {config.model_type} model without experts, so there is nothing to fuse; "
            "use transformers' exporter directly"
        )
    return decoder


def load_model(name: str, dtype: ExportDType) -> PreTrainedModel:
    """`name` is a folder or a name on the Hugging Face Hub. Code that comes with a checkpoint is never run.

    Weights in safetensors files stay there: the model reads each one whenever it computes with it.
    """
    config = _load_config(name)
    auto_class = _auto_class(name, config)
    if quantisation := _quantisation(name, config):
        quantisation["dequantize"] = True
    options = {"trust_remote_code": False, "use_kernels": False, "output_loading_info": True}
    try:
        with deferred_loading():
            model, loading = auto_class.from_pretrained(name, config=config, dtype=_TORCH_DTYPES[dtype], **options)
    except Exception as error:  # every weight format has errors of its own
        raise MoeFuseError(f"cannot load the weights of {name}: {root_cause(error)}; download them again") from error
    # transformers would fill these with random numbers.
    if missing := sorted(loading["missing_keys"]):
        raise MoeFuseError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}; download it again")
    decoder = _text_decoder(model)
    decoder.generation_config = copy.deepcopy(model.generation_config)
    return decoder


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


def context_of(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)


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


def _auto_class(name: str, config: PreTrainedConfig) -> Any:
    kind = f"{name} is a {config.model_type} model"
    if config.is_encoder_decoder:
        raise MoeFuseError(
            f"{kind}, which has an encoder, and only decoders can be exported here; {EXPORT_IT_YOURSELF}"
        )
    for auto_class in _WRITERS_OF_TEXT:
        if type(config) in auto_class._model_mapping:
            return auto_class
    raise MoeFuseError(
        f"{kind}, for which transformers has no class that predicts the next token, "
        f"and only decoders of text can be exported here; {EXPORT_IT_YOURSELF}"
    )


def _text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """A multimodal model is its own, when it is given only tokens. One that merely chains others has it first."""
    runnable = (part for part in model.modules() if type(part).forward is not torch.nn.Module.forward)
    return next(part for part in runnable if isinstance(part, PreTrainedModel))


def _quantisation(name: str, config: PreTrainedConfig) -> dict[str, Any] | None:
    quantisation: dict[str, Any] | None = getattr(config, "quantization_config", None)
    if quantisation and (method := quantisation.get("quant_method")) not in _READABLE_FORMATS:
        raise MoeFuseError(f"{name} is quantised with {method}; export the unquantised checkpoint with --weights")
    return quantisation
