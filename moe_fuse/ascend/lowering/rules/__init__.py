"""For each operator that needs it, how to say the same within the vocabulary."""

from moe_fuse.ascend.lowering.rules import (
    elementwise,
    group_query,
    indexing,
    layers,
    products,
    quantised,
    reductions,
    shapes,
    windows,
)
from moe_fuse.ascend.lowering.site import Rule

_MODULES = (elementwise, group_query, indexing, layers, products, quantised, reductions, shapes, windows)

# By domain and operator. A module's table writes another domain as `domain::Operator`.
RULES: dict[tuple[str, str], Rule] = {
    (key.rpartition("::")[0], key.rpartition("::")[2]): rule
    for module in _MODULES
    for key, rule in module.RULES.items()
}

# No release is known to misread these, and ATC's own kernels would be faster, so `--allow-op` keeps them whole. Their
# plugins are binary or were not read, and Einsum has no kernel but a closed graph pass.
UNREAD = {"AveragePool", "BatchNormalization", "Conv", "Einsum", "LayerNormalization", "MaxPool"}
UNREAD |= {"GroupQueryAttention"}  # for a user who has a plugin for it
