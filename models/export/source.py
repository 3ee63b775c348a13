"""The unfused export as a model for the pass to read, although its weights are in no ONNX file."""

import re
import tempfile
from collections.abc import Iterator, Mapping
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
        self._weights = weights
        self.paths = _Files(weights, scratch)  # type: ignore[assignment]

    def read(self, extent: tensors.Extent) -> Array:
        return self._weights[extent.location].lazy.read().ravel().view(np.uint8)


class _Files(Mapping[str, Path]):
    """Writes a tensor out when its path is asked for, in place of those of another layer."""

    def __init__(self, weights: dict[str, Streamed], scratch: Path) -> None:
        self._weights, self._layer = weights, ""
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._paths = {name: self._folder / str(number) for number, name in enumerate(weights)}

    def __getitem__(self, name: str) -> Path:
        layer = re.match(r".*?\.\d+\.", name)
        if layer and layer[0] != self._layer:
            for other, path in self._paths.items():
                if self._layer and other.startswith(self._layer):
                    path.unlink(missing_ok=True)
            self._layer = layer[0]
        if not self._paths[name].exists():
            with self._paths[name].open("wb") as file:
                self._weights[name].tofile(file)
        return self._paths[name]

    def values(self):  # type: ignore[no-untyped-def]
        """Where the files would be."""
        return self._paths.values()

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
