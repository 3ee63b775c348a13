"""Whatever can run a model: onnxruntime here, and the back ends in `moe_fuse.ascend`."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import onnx
import onnxruntime as ort

from moe_fuse import runtime
from moe_fuse.arrays import BFLOAT16, FLOAT32, Array
from moe_fuse.checking import specified
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile, runnable, tensors
from moe_fuse.files.compatibility import locate_data, use_exact_arithmetic
from moe_fuse.graph import walk
from moe_fuse.operators.definitions import DOMAIN

Feed = Mapping[str, Array]

_BFLOAT16 = onnx.TensorProto.BFLOAT16
_FATAL_ONLY = 4  # errors reach us as exceptions; onnxruntime need not print them as well


class Runner(Protocol):
    @property
    def name(self) -> str:
        """What does the arithmetic, in a user's words."""

    def run(self, feeds: Feed, names: Sequence[str]) -> list[Array]:
        """The graph outputs called `names`. Every failure is a MoeFuseError."""


class RunError(MoeFuseError):
    """onnxruntime could not load or run a model."""

    def __init__(self, action: str, path: Path, cause: str) -> None:
        self.cause = " ".join(cause.split())
        super().__init__(f"onnxruntime cannot {action} {path}: {self.cause}")


def has_fused_nodes(model: onnx.ModelProto) -> bool:
    return any(node.domain == DOMAIN for scope in walk.scopes(model) for node in scope.node)


def adapted(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """A copy that onnxruntime's CPU provider can run, and a sentence for each way in which it is not the model."""
    notes = []
    if specified.is_needed(model):
        model = copy.deepcopy(model)
        notes += [
            f"onnxruntime's CPU provider cannot run this {operator}, so the reference follows the operator's "
            "specification instead"
            for operator in specified.stand_in(model)
        ]
    rounded = {n.output[0] for n in walk.nodes(model) for a in n.attribute if a.name == "to" and a.i == _BFLOAT16}
    if _computes_in_bfloat16(model, rounded):
        return runnable(model), [
            *notes,
            "onnxruntime's CPU provider has no bfloat16, so the reference was widened to float32",
        ]
    # A cast to bfloat16 and back is a rounding that onnxruntime can do, and that widening would lose.
    return runnable(model, widen=not rounded), notes


def _computes_in_bfloat16(model: onnx.ModelProto, rounded: set[str]) -> bool:
    """Values that are only stored or rounded so, and cast before their use, do not count."""
    declared = (value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output))
    stored = {t.name for graph in walk.graphs(model) for t in graph.initializer if t.data_type == _BFLOAT16}
    if _BFLOAT16 in declared or any(value.name in rounded for value in model.graph.output):
        return True
    return any(
        (node.op_type != "Cast" and not rounded.isdisjoint(node.input))
        or (node.op_type in ("Add", "Einsum", "Gemm", "MatMul", "Mul") and not stored.isdisjoint(node.input))
        for node in walk.nodes(model)
    )


class OnnxRuntime:
    """A session on the CPU, opened from the model in memory.

    `tuned` gives onnxruntime's defaults. Otherwise the graph runs as written: folding constants and pre-packing would
    copy the weights. `folder` holds the external data, if that is not the model's own.
    """

    def __init__(
        self, model: ModelFile, *, kernels: bool, tuned: bool = False, threads: int = 0, folder: Path | None = None
    ) -> None:
        self._path = model.path
        proto, self.notes = adapted(model.proto)
        fused = has_fused_nodes(proto)
        self.name = f"onnxruntime {ort.__version__} CPU"
        if fused and kernels:
            self.name += f" with the moe-fuse kernels ({runtime.cpu_level()})"
            _drop_function_bodies(proto)
        elif fused:
            self.name += " with the function bodies, no kernels"
        if not tuned:
            use_exact_arithmetic(proto)
        options = _options(tuned)
        if folder := folder or _gather_locations(proto, model):
            locate_data(options, proto, folder)
        with self._reporting("load"):
            self.session = runtime.session(
                proto.SerializeToString(), kernels=fused and kernels, threads=threads, options=options
            )

    def run(self, feeds: Feed, names: Sequence[str]) -> list[Array]:
        """With no `names`, all outputs."""
        widened = {name: array.astype(FLOAT32) if array.dtype == BFLOAT16 else array for name, array in feeds.items()}
        with self._reporting("run"):
            return list(self.session.run(names, widened))

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except MoeFuseError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise RunError(action, self._path, str(error)) from error


def _options(tuned: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Sessions take turns, and the threads of one that has finished must not spin on the next one's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not tuned:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def _drop_function_bodies(model: onnx.ModelProto) -> None:
    """With nothing to fall back on, a run that succeeds was the kernels' work."""
    for position in reversed(range(len(model.functions))):
        if model.functions[position].domain == DOMAIN:
            del model.functions[position]


def _gather_locations(proto: onnx.ModelProto, model: ModelFile) -> Path | None:
    """Returns a folder to which all locations now lead, with links resolved, since onnxruntime would refuse them."""
    paths = model.data.paths
    if not paths:
        return None
    folder = Path(os.path.commonpath([path.parent for path in paths.values()]))
    for tensor, _ in walk.tensors(proto):
        if tensors.is_external(tensor):
            extent = tensors.extent_of(tensor)
            tensors.set_extent(tensor, extent._replace(location=str(paths[extent.location].relative_to(folder))))
    return folder
