"""The MoE blocks of the installed transformers, and a few whole one-layer models."""
# ruff: noqa: SIM905

import importlib
import inspect
import re
from dataclasses import replace
from functools import partial
from itertools import cycle

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.exports.generate_case import HIDDEN, VOCABULARY, WIDTH, Case

EXPERTS, TOP_K = 8, 2
CURRENT = int(transformers.__version__.split(".")[0]) >= 5
TAG = "v" + "".join(transformers.__version__.split(".")[:2])

# Routers and experts of the kinds in the corpus.
REGULAR = """aria dbrx deepseek_v2 deepseek_v3 dots1 ernie4_5_moe flex_olmo glm4_moe gpt_oss granitemoe hunyuan_v1_moe
    jamba jetmoe lfm2_moe llama4 minimax minimax_m2 mixtral nemotron_h olmoe qwen2_moe qwen3_moe qwen3_next
    qwen3_vl_moe""".split()
ODD_ROUTER = ["phimoe"]
# Capacities, experts without weights, norms inside experts, and newer families that may hold anything.
IRREGULAR = """afmoe axk2 bailing_hybrid beam cohere2_moe deepseek_v4 doge ergo exaone_moe flint glm5_next hy_v3 hy_v4
    inkling inkling2 kimi_linear kolibri1 laguna lara_mini longcat_flash mimo_v2_flash minimax_m3_vl mistral4
    mistral_large4 muse_spark nllb_moe qwen4_moe step3p7 switch_transformers""".split()
EVERY_FORM = "aria dbrx glm4_moe gpt_oss hunyuan_v1_moe jamba lfm2_moe longcat_flash nemotron_h olmoe phimoe".split()
WHOLE_MODELS = "gemma4_text glm4_moe granitemoeshared jetmoe olmoe".split()

BLOCK_CLASS = re.compile(r"(MoeBlock|MoEBlock|MoE|Moe|SparseMLP|MoELayer|DbrxFFN|GptOssMLP)$")
SIZES = {
    "hidden_size d_model": HIDDEN,
    "intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size d_ff": WIDTH,
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERTS,
    "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts": TOP_K,
    "n_group": 4,
    "topk_group zero_expert_num num_key_value_heads": 2,
    "num_attention_heads": 4,
    "head_dim global_head_dim kv_channels expert_capacity": 8,
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "num_hidden_layers": 1,
    "first_k_dense_replace hidden_size_per_layer_input pad_token_id": 0,
    "enable_moe_block": True,
    "use_cache": False,
}


def _config(family, implementation):
    config = CONFIG_MAPPING[family]().get_text_config()
    for part in (config, getattr(config, "ffn_config", config)):
        for names, value in SIZES.items():
            for name in names.split():
                if hasattr(part, name):
                    setattr(part, name, value)
    if family == "jetmoe":
        config.num_attention_heads = TOP_K * config.num_key_value_heads
    config._experts_implementation = implementation
    config._attn_implementation = "eager"
    return config


def _block(family, implementation):
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    block = next(
        value
        for name, value in vars(source).items()
        if BLOCK_CLASS.search(name) and inspect.isclass(value) and value.__module__ == source.__name__
    )
    config = _config(family, implementation)
    extras = {"layer_idx": 5 if family == "deepseek_v4" else 0, "ffn_dim": WIDTH}
    return block(config, **{name: extras[name] for name in inspect.signature(block).parameters if name in extras})


def _whole_model(family, implementation):
    config = _config(family, implementation)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[-1:]
    return transformers.AutoModelForCausalLM.from_config(config)


def _case(family, implementation, exporter, opset, whole_model=False):
    expect = "fuse-experts" if family in ODD_ROUTER else "fuse" if family in REGULAR else "fuse-or-leave"
    form = {"eager": "loop", "batched_mm": "gather", "grouped_mm": "sorted"}[implementation]
    return Case(
        name=f"{family}_{'model_' * whole_model}{TAG}_{implementation}_{exporter}",
        build=partial(_whole_model if whole_model else _block, family, implementation),
        family=family,
        form=form,
        experts=EXPERTS,
        top_k=TOP_K,
        expect=expect,
        note="`form` follows the experts implementation asked for; a family with code of its own ignores that.",
        library=f"transformers {transformers.__version__}",
        exporter=exporter,
        opset=opset,
        whole_model=whole_model,
    )


def _variants(case):
    yield replace(case, name=f"{case.name}_fp16", dtype="float16")
    yield replace(case, name=f"{case.name}_bf16", dtype="bfloat16")
    yield replace(case, name=f"{case.name}_static", static=True)
    yield replace(case, name=f"{case.name}_unoptimised", optimise=False)
    if case.exporter == "ts":
        yield replace(case, name=f"{case.name}_functions", functions=True, opset=17)


def cases(folder):
    families = [family for family in REGULAR + ODD_ROUTER + IRREGULAR if family in CONFIG_MAPPING]
    older_opsets, newer_opsets = cycle(range(13, 21)), cycle(range(18, 24))
    for family in families:
        if not CURRENT:
            yield _case(family, "eager", "ts", next(older_opsets))
            if family in EVERY_FORM:
                yield _case(family, "eager", "dynamo", next(newer_opsets))
            continue
        yield _case(family, "batched_mm", "hf", next(newer_opsets))
        if family in EVERY_FORM:
            yield _case(family, "grouped_mm", "hf", next(newer_opsets))
            yield _case(family, "batched_mm", "ts", next(older_opsets))
            yield _case(family, "eager", "ts", 17)
    if CURRENT:
        for family, implementation in [("glm4_moe", "batched_mm"), ("olmoe", "grouped_mm"), ("gpt_oss", "batched_mm")]:
            yield from _variants(_case(family, implementation, "hf", 20))
    else:
        for family in ("olmoe", "glm4_moe", "gpt_oss"):
            if family in families:
                yield from _variants(_case(family, "eager", "ts", 17))
    for family in WHOLE_MODELS:
        if family in CONFIG_MAPPING:
            settings = ("batched_mm", "hf", 23) if CURRENT else ("eager", "ts", 14)
            yield _case(family, *settings, whole_model=True)
