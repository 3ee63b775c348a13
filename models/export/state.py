"""What a model carries from call to call: keys and values, and the fixed-size state of a hybrid's other layers."""

from typing import Any

from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache, cache_utils

# A sliding layer counts its positions in a Python integer, which tracing would freeze. These keep all positions, and
# the attention mask alone applies the window.
_WITHOUT_WINDOW: dict[type, Any] = {
    cache_utils.DynamicSlidingWindowLayer: cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer: cache_utils.DynamicCompressedLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.StaticSlidingWindowLayer: cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowCompressedLayer: cache_utils.StaticCompressedLayer,
    cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer: (
        cache_utils.LinearAttentionAndStaticFullAttentionLayer
    ),
}


class Untraceable(Exception):
    """The message says what it is about the model."""


def dynamic_cache(config: PreTrainedConfig) -> Cache:
    return _without_windows(DynamicCache(config=config))


def static_cache(config: PreTrainedConfig, context: int) -> Cache:
    """A cache of `context` positions in every layer, those with a sliding window too."""
    return _without_windows(StaticCache(config, context), max_cache_len=context)


def _without_windows(cache: Cache, **options: int) -> Cache:
    for number, layer in enumerate(cache.layers):
        if replacement := _WITHOUT_WINDOW.get(type(layer)):
            states = {"number_of_states": layer.number_of_states} if hasattr(layer, "number_of_states") else {}
            cache.layers[number] = replacement(**options, **states)
        elif isinstance(layer, tuple(_WITHOUT_WINDOW)):
            raise Untraceable("it has a sliding-window cache of its own, whose count of positions a trace would freeze")
    return cache
