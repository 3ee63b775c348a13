"""Fusing as one step of an onnx-graphsurgeon script: `python examples/surgery.py model.onnx edited.onnx`.

The script's own edit makes a language model return only its last position's logits.
"""

import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import moe_fuse


def keep_last_position(graph: gs.Graph) -> None:
    logits = graph.outputs[0]
    batch, _, vocabulary = logits.shape
    last = gs.Variable("last_logits", logits.dtype, [batch, vocabulary])
    position = gs.Constant("last_position", np.array(-1, np.int64))
    graph.nodes.append(gs.Node("Gather", attrs={"axis": 1}, inputs=[logits, position], outputs=[last]))
    graph.outputs[0] = last


def main(source: str, output: str) -> None:
    graph = gs.import_onnx(onnx.load(source))
    graph, report = moe_fuse.fuse_model(graph)
    for block in report["blocks"]:
        print(block["node"], block["status"], block.get("reason", ""))
    keep_last_position(graph)
    # Sorting the functions too would recurse for ever in a model that has an If or a Loop.
    onnx.save(gs.export_onnx(graph.cleanup().toposort(mode="nodes")), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
