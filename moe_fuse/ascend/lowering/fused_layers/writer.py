"""Writes the nodes that take a layer's place."""

from collections.abc import Callable, Sequence

from onnx import NodeProto, helper

from moe_fuse.arrays import DType
from moe_fuse.ascend import limits
from moe_fuse.ascend.lowering.draft import Draft
from moe_fuse.ascend.lowering.fused_layers.reader import Reader
from moe_fuse.ascend.lowering.inference import Inference
from moe_fuse.ascend.lowering.site import NoEquivalentError, Site
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.ascend.vendor_layers import Layer
from moe_fuse.graph import facts
from moe_fuse.passes.tracing.sizes import Size, Sizes


class Writer:
    """What it writes must be in the vocabulary."""

    def __init__(self, draft: Draft, reader: Reader, soc: str, narrowed_to: Callable[[str], DType | None]) -> None:
        """`narrowed_to` gives the type that `--dtype` will convert a product to, by the node's name."""
        self.narrowed_to = narrowed_to
        self.nodes: list[NodeProto] = []
        self._draft, self._reader, self._soc, self._known = draft, reader, soc, Inference(draft)
        self._shared: dict[tuple[object, ...], list[str]] = {}

    def require_fit(self, op: Layer, dtype: DType, width: Size) -> None:
        if not isinstance(width, int):
            raise NoEquivalentError("its width is not fixed")
        if reason := limits.unfit(op, dtype, [[width]], self._soc):
            raise NoEquivalentError(reason)

    def site_for(self, node: NodeProto) -> Site:
        return Site(self._draft, self._known, self._draft.proto.graph, node, OPSET)

    def shared(self, key: tuple[object, ...], make: Callable[[], list[str]]) -> list[str]:
        """The layers of a model have the same mask and the same angles."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def declare(self, name: str, dtype: DType, shape: Sizes) -> str:
        fixed = [size if isinstance(size, int) else None for size in shape]
        self._draft.types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), fixed)
        return name

    def converted(self, site: Site, name: str, dtype: DType) -> str:
        """Of a value that the model had."""
        outline = self._reader.outline(name)
        return self.declare(site.converted(name, outline.dtype, dtype), dtype, outline.shape)

    def add(self, site: Site, op: Layer, inputs: Sequence[str]) -> str:
        """Under the name of the node that it replaces."""
        result = op.add_to(site, inputs)
        self._draft.types[result] = self._draft.types[inputs[0]]
        site.nodes[-1].name = site.original.name
        return result

    def finish(self, site: Site) -> None:
        """The site's last node gives the layer's result."""
        (name,) = site.original.output
        site.nodes[-1].output[0] = self.declare(name, self._reader.dtype(name), self._reader.shape(name))
        for node in site.nodes:
            if facts.dtype_of(self._draft.types, node.output[0]) is None:
                self._known.record(node)
        self.nodes += site.nodes
