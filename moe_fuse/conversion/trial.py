"""Runs a rewrite on onnxruntime CPU, beside the NumPy reference on the weights that it replaces."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.checking import tolerances
from moe_fuse.checking.measures import token_errors
from moe_fuse.checking.sessions import OnnxRuntime, RunError
from moe_fuse.conversion.blocks import Block, Product, Rewrite, Unconvertible
from moe_fuse.conversion.contrib import CONTRIB, routing_of
from moe_fuse.files import ModelFile
from moe_fuse.files.data import DataFiles
from moe_fuse.operators import bodies, reference

_TOKENS = 32
_LARGE_INPUT = 16.0  # enough to reach clamps, and little enough for float16
_CAUSE_LETTERS = 300


class Trial:
    """Made-up tokens that reach every expert of a block. Each method returns the worst relative error."""

    def __init__(self, block: Block, folder: Path) -> None:
        """`folder` holds the rewrites' tensors."""
        self._block, self._folder, self._rng = block, folder, np.random.default_rng(0)
        count, k = max(_TOKENS, -(-block.experts // block.top_k)), block.top_k
        self._ids = (np.arange(count * k) % block.experts).reshape(count, k).astype(np.int32)
        self._mix = self._rng.uniform(0.1, 1, self._ids.shape).astype(FLOAT32)
        self._plan = reference.dispatch(self._ids, block.experts)

    def of_product(self, product: Product, rewrite: Rewrite) -> float:
        x = self._rows(product, len(self._ids) if "order" in product.inputs else self._ids.size)
        values = {"x": x, "offsets": self._plan.offsets, "order": self._plan.order, "mix": self._mix}
        feed = {name: values[role] for role, name in product.inputs.items() if role in values}
        return self._judge(rewrite, product, feed, self._multiply(product, x))

    def of_experts(self, products: list[Product], rewrite: Rewrite) -> float:
        """From the tokens and their routing to the block's sum."""
        ids, mix = routing_of(self._block)
        rows = self._rows(products[0], len(self._ids))
        feed = {products[0].inputs["x"]: rows, ids: self._ids} | ({mix: self._mix} if mix else {})
        for product in products:
            rows = self._multiply(product, rows)
        expected = reference.combine(rows, self._plan.inverse, self._mix if mix else None)
        return self._judge(rewrite, products[0], feed, expected)

    def _rows(self, product: Product, count: int) -> Array:
        rows = self._rng.standard_normal((count, product.op.in_features), FLOAT32)
        if product.op.gate_max < np.inf or product.op.up_max < np.inf or product.op.up_min > -np.inf:
            rows[::8] *= _LARGE_INPUT
        return rows.astype(product.dtype)

    def _multiply(self, product: Product, x: Array) -> Array:
        order = self._plan.order if "order" in product.inputs else None
        mix = self._mix if "mix" in product.inputs else None
        return reference.grouped_matmul(product.op, x, product, self._plan.offsets, order, mix, product.bias)  # type: ignore[arg-type]

    def _judge(self, rewrite: Rewrite, product: Product, feed: dict[str, Array], expected: Array) -> float:
        errors = token_errors(expected, self._run(rewrite, feed))[np.isfinite(expected).all(1)]
        bound = tolerance(product, rewrite.losses)
        if not errors.size:
            raise Unconvertible("the block gives no finite result, so a conversion cannot be checked")
        if rewrite.losses and not errors.mean() <= bound:
            raise Unconvertible(f"at this precision it is off by {errors.mean():.2g} on average; choose a higher one")
        if not rewrite.losses and not errors.max() <= bound:
            raise Unconvertible(f"the converted block is off by {errors.max():.2g}, past the tolerance of {bound:g}")
        return float(errors.max())

    def _run(self, rewrite: Rewrite, feed: dict[str, Array]) -> Array:
        builder = rewrite.builder
        kinds = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in feed.items()}
        inputs = [helper.make_tensor_value_info(name, kinds[name], value.shape) for name, value in feed.items()]
        outputs = [onnx.ValueInfoProto(name=builder.nodes[-1].output[0])]
        graph = helper.make_graph(builder.nodes, "trial", inputs, outputs, rewrite.tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", builder.opset)])
        model.opset_import.add(domain=CONTRIB, version=1)
        bodies.attach(model, builder.functions.values())
        excerpt = ModelFile(self._folder, model, DataFiles(self._folder, {}), on_disk=False)
        try:
            return OnnxRuntime(excerpt, kernels=True, folder=self._folder).run(feed, [])[0]
        except RunError as error:
            cause = error.cause[:_CAUSE_LETTERS]
            raise Unconvertible(f"this onnxruntime's CPU provider cannot run the converted block: {cause}") from error


def tolerance(product: Product, losses: tuple[str, ...]) -> float:
    rounding = tolerances.FLOAT32 if product.dtype == FLOAT32 else tolerances.HALF
    return max([rounding, *(tolerances.LOSSY[loss] for loss in losses)])
