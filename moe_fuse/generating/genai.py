"""Describes an exported folder to onnxruntime-genai, which has C#, Java and C++ interfaces."""

import json
import shutil
from pathlib import Path

from onnx import ModelProto

from moe_fuse import runtime
from moe_fuse.generating import interface
from moe_fuse.generating.settings import Settings

CONFIG = "genai_config.json"
# genai allocates a shared cache for this many positions at once. A caller can ask for more.
_DEFAULT_LENGTH = 4096
_ERRORS_ONLY = 3


def write_genai_config(folder: Path, model: ModelProto) -> bool:
    """False for a graph that genai cannot drive: one with fixed shapes, or whose layers' caches are not all alike."""
    shapes = {v.name: [axis.dim_value for axis in v.type.tensor_type.shape.dim] for v in model.graph.input}
    caches = [tuple(shape) for name, shape in shapes.items() if name.startswith(interface.PAST)]
    names = {"key": "layers.%d.keys", "value": "layers.%d.values"}
    expected = (interface.PAST + name % layer for layer in range(len(caches) // 2) for name in names.values())
    if len(set(caches)) != 1 or shapes[interface.IDS][1] or not all(name in shapes for name in expected):
        return False
    settings, (_, heads, _, width) = Settings(folder), caches[0]
    sampling, context = settings.sampling(), settings.context or _DEFAULT_LENGTH
    # genai loads a library only from the model's folder or its own.
    library = Path(shutil.copy(runtime.library_path(), folder))
    decoder = {
        "filename": interface.MODEL,
        "session_options": {
            "custom_ops_library": library.name,
            "enable_mem_pattern": False,
            "log_severity_level": _ERRORS_ONLY,
            "provider_options": [],
        },
        "head_size": width,
        "hidden_size": settings.model["hidden_size"],
        "num_attention_heads": settings.model.get("num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": len(caches) // 2,
        "inputs": {name: name for name in (interface.IDS, interface.MASK, interface.POSITIONS) if name in shapes}
        | {f"past_{kind}_names": interface.PAST + name for kind, name in names.items()},
        "outputs": {"logits": interface.LOGITS}
        | {f"present_{kind}_names": interface.PRESENT + name for kind, name in names.items()},
    }
    stops, pad = settings.stop_tokens, settings.generation.get("pad_token_id")
    last = stops[0] if stops else settings.vocabulary - 1
    config = {
        "model": {
            "type": "decoder",
            "context_length": context,
            "vocab_size": settings.vocabulary,
            "eos_token_id": stops or last,
            "pad_token_id": last if pad is None else pad,
            "decoder": decoder,
        },
        "search": {
            "max_length": min(context, _DEFAULT_LENGTH),
            "past_present_share_buffer": any(entry.key == interface.IN_PLACE for entry in model.metadata_props),
            "do_sample": bool(sampling.temperature),
            "temperature": sampling.temperature or 1.0,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "repetition_penalty": sampling.repetition_penalty,
        },
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    return True
