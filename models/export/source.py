"""The unfused export as a model for the pass to read, although its weights are in no ONNX file."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from moe_fuse.arrays import Array
from moe_fuse.files import ModelFile, tensors
from moe_fuse.files.data import DataFiles
from moe_fuse.models.export.options import MODEL
from moe_fuse.models.export.weights import Streamed
from moe_fuse.passes.weights import Lazy

_IN_MEMORY_BYTES = 256 << 20


@dataclass
class StreamedModel(ModelFile):
    """Each large tensor has a data file of its own, which exists only while the check of its block needs it."""

    weights: dict[str, Streamed] = field(default_factory=dict)  # by location

    def expression(self, tensor: TensorProto) -> Array | Lazy:
        """For the pass, which then reads an expert at a time."""
        return (
            self.weights[tensors.extent_of(tensor).location].lazy if tensors.is_external(tensor) else self.array(tensor)
        )


def streamed_model(program: ir.Model, scratch: Path) -> StreamedModel:
    values = [value for value in program.graph.initializers.values() if isinstance(value.const_value, Streamed)]
    weights = {str(value.name): value.const_value for value in values if isinstance(value.const_value, Streamed)}
    for value, (name, weight) in zip(values, weights.items(), strict=True):
        value.const_value = ir.ExternalTensor(name, 0, weight.nbytes, weight.dtype, shape=weight.shape, name=name)
    try:
        proto = ir.to_proto(program)
    finally:
        for value, weight in zip(values, weights.values(), strict=True):
            value.const_value = weight
    return StreamedModel(scratch / MODEL, proto, _Data(weights, scratch), on_disk=False, weights=weights)


class _Data(DataFiles):
    def __init__(self, weights: dict[str, Streamed], scratch: Path) -> None:
        self._weights, self.paths = weights, _Files(weights, scratch)

    def read(self, extent: tensors.Extent) -> Array:
        if extent.length <= _IN_MEMORY_BYTES:
            return self._weights[extent.location].lazy.read().ravel().view(np.uint8)
        path = self.paths[extent.location]
        data = np.asarray(np.memmap(path, mode="r"))
        path.unlink()
        return data


class _Files(dict[str, Path]):
    """Writes a tensor out when its path is looked up, in place of those of another layer."""

    def __init__(self, weights: dict[str, Streamed], scratch: Path) -> None:
        super().__init__((name, scratch / str(number)) for number, name in enumerate(weights))
        self._weights, self._layer = weights, ""

    def __getitem__(self, name: str) -> Path:
        path, layer = super().__getitem__(name), re.match(r".*?\.\d+\.", name)
        if layer and layer[0] != self._layer:
            for other, earlier in self.items():
                if self._layer and other.startswith(self._layer):
                    earlier.unlink(missing_ok=True)
            self._layer = layer[0]
        if not path.exists():
            with path.open("wb") as file:
                self._weights[name].tofile(file)
        return path
