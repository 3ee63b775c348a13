"""Generates text from a folder that `moe-fuse export` wrote. Needs the `export` extra.

transformers' `ExportedModel` runs the graph and its `GenerationMixin` decodes. It has nothing that joins the two.
"""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.exporters.base import ExportedModel
from transformers.exporters.runners.runner_onnx import OnnxModelRunner
from transformers.modeling_outputs import CausalLMOutputWithPast

from moe_fuse.errors import MoeFuseError
from moe_fuse.generating.caches import empty_cache
from moe_fuse.generating.interface import MANIFEST, PAST
from moe_fuse.runtime import session_options


def load(folder: str | Path, *, kernels: bool = True, threads: int = 0) -> "ExportedLanguageModel":
    """Opens an exported folder on the CPU. The result has transformers' `generate`."""
    if not Path(folder, MANIFEST).is_file():
        raise MoeFuseError(f"{folder} has no {MANIFEST}; give a folder that `moe-fuse export` wrote")
    options = session_options(kernels, threads)
    return ExportedLanguageModel(ExportedModel.from_pretrained(folder, device="cpu", session_options=options))


class ExportedLanguageModel(PreTrainedModel, GenerationMixin):  # type: ignore[no-untyped-call]
    def __init__(self, exported: ExportedModel) -> None:
        if exported.config is None or exported.generation_config is None:
            raise MoeFuseError("this export lacks its config or generation config; make one with `moe-fuse export`")
        super().__init__(exported.config)
        self.exported = exported
        self.generation_config = exported.generation_config
        runner = cast(OnnxModelRunner, exported.runners["model"])
        self._session = runner.session
        self._shapes = {value.name: value.shape for value in runner.session.get_inputs()}
        if not any(name.startswith(PAST) for name in self._shapes):
            raise MoeFuseError("this export has no KV cache; make one with `moe-fuse export`")
        context = self._shapes["attention_mask"][1]
        self._context = context if isinstance(context, int) else None

    @property
    def device(self) -> torch.device:
        return self.exported.device

    @property
    def dtype(self) -> torch.dtype:
        return self.exported.dtype

    def create_masks_for_generate(self, attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """The graph builds its own causal masks from the padding mask."""
        return attention_mask

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        batch, tokens = input_ids.shape
        if isinstance(fixed := self._shapes["input_ids"][0], int) and batch != fixed:
            raise MoeFuseError(
                f"this export takes batches of {fixed}, not {batch}; export it without --context and --ort-fusions"
            )
        past = 0 if cache is None else int(cache.get_seq_length())
        if attention_mask is None:
            attention_mask = torch.ones(batch, past + tokens, dtype=torch.int64)
        if position_ids is None:
            position_ids = torch.arange(past, past + tokens).repeat(batch, 1)
        if cache is None or not past:
            cache = self._empty_cache(batch)
        if self._context is None:
            return self._run(input_ids, attention_mask, position_ids, cache)
        return self._run_static(input_ids, attention_mask, position_ids, cache, self._context)

    def _run(self, ids: Tensor, mask: Tensor, positions: Tensor, cache: Cache) -> CausalLMOutputWithPast:
        output: CausalLMOutputWithPast = self.exported(
            input_ids=ids.long(), attention_mask=mask.long(), position_ids=positions.long(), cache=cache
        )
        return output

    def _run_static(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: Cache, context: int
    ) -> CausalLMOutputWithPast:
        """Feeds the tokens in calls of the graph's size. The last is padded, and the cache then forgets the padding."""
        width = self._shapes["input_ids"][1]
        tokens, padding = ids.shape[1], -ids.shape[1] % width
        if mask.shape[1] + padding > context:
            raise MoeFuseError(f"this export's {context} positions are used up; export with a larger --context")
        mask = pad(mask, (0, context - mask.shape[1]))
        ids, positions = pad(ids, (0, padding)), pad(positions, (0, padding))
        logits = []
        for start in range(0, tokens, width):
            output = self._run(ids[:, start : start + width], mask, positions[:, start : start + width], cache)
            cache = output["cache"]
            logits.append(output["logits"])
        if padding:
            cache.crop(-padding)
        output["logits"] = torch.cat(logits, dim=1)[:, :tokens]
        return output

    def _empty_cache(self, batch: int) -> Cache:
        """The graph needs tensors even for no positions, where transformers' caches start without any.

        The runner finds them by their paths, and returns a real cache.
        """
        tensors = empty_cache(self._session, batch)
        return cast(Cache, {name.removeprefix(PAST): torch.from_numpy(tensors[name]) for name in tensors})
