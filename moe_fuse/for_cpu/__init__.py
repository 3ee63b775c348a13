"""`--for cpu`: turns an exported graph into the fastest one for generating on a CPU."""

import copy

from moe_fuse.arrays import FLOAT16
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.for_cpu.cache import is_in_place, put_cache_in_place, set_cache_type
from moe_fuse.for_cpu.chains import write_chained
from moe_fuse.for_cpu.check import check_rewrite
from moe_fuse.for_cpu.sizes import Unproven
from moe_fuse.for_cpu.trimming import divide_in_norms, select_logits
from moe_fuse.generating import interface
from moe_fuse.report import Progress, silent

__all__ = ["is_in_place", "rewrite_for_cpu", "write_chained"]


def rewrite_for_cpu(source: ModelFile, lossy: bool, progress: Progress = silent) -> list[str]:
    """Edits `source.proto`, and says what it did. A `lossy` model gets a 16-bit cache."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in source.proto.graph.input}
    if interface.IDS not in inputs or not any(name.startswith(interface.PAST) for name in inputs):
        raise MoeFuseError(f"--for cpu needs a model that `moe-fuse export` wrote, and {source.path} is none")
    if inputs[interface.IDS][1].dim_value:
        raise MoeFuseError("--for cpu needs free shapes; export without --context")
    model = copy.deepcopy(source.proto)
    progress("Rewriting attention", 0, 0)
    try:
        if not is_in_place(model):
            put_cache_in_place(model, source.array)
            divide_in_norms(model, source.array)
            select_logits(model, source.array)
            progress("Checking the new attention", 0, 0)
            check_rewrite(source, model)
        if lossy:
            set_cache_type(model, FLOAT16)
        notes = [f"The cache is written in place{', in float16' if lossy else ''}."]
    except Unproven as reason:
        divide_in_norms(model, source.array)
        notes = [f"Attention stays as it was exported, and copies its cache for each token: {reason}."]
    if not select_logits(model, source.array):
        notes.append("Every token gets logits: the output head is of no known form.")
    source.proto.CopyFrom(model)
    return notes
