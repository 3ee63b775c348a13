"""Draws before-after.svg from a corpus file and its fusion. Needs Graphviz: `python docs/images/before-after.py`."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import onnx

import moe_fuse

HERE = Path(__file__).parent
MODEL = HERE.parents[1] / "models/corpus/mixtral_block_loop_dynamo.onnx"
WIDTH, HEIGHT, TOP, MARGIN = 900, 700, 76, 16
BEFORE_WIDTH, AFTER_LEFT = 610, 680
INK, FAINT = "#1b2230", "#5c6679"
FONT = "Helvetica,Arial,sans-serif"


def colours(node: onnx.NodeProto) -> str:
    if node.domain == "moe_fuse":
        return 'fillcolor="#1d55c4" fontcolor=white height=0.42'
    return 'fillcolor="#bcd2fb"' if node.op_type == "Gemm" else 'fillcolor="#e4e7ed"'


def statements(graph: onnx.GraphProto) -> Iterator[str]:
    sources = {value.name: value.name for value in graph.input}
    for number, node in enumerate(graph.node):
        yield f"n{number} [label={json.dumps(node.op_type)} {colours(node)}]"
        yield from dict.fromkeys(f"{sources[name]} -> n{number}" for name in node.input if name in sources)
        sources |= dict.fromkeys(node.output, f"n{number}")
    yield from (f"{sources[value.name]} -> {value.name}" for value in graph.output)
    yield from (f'{value.name} [style="" fontcolor="{FAINT}"]' for value in (*graph.input, *graph.output))


def panel(graph: onnx.GraphProto, left: int, width: int, spacing: float, title: str, caption: str) -> str:
    source = f"""digraph {{
        graph [bgcolor=transparent nodesep=0.1 ranksep={spacing}]
        node [shape=box style="rounded,filled" penwidth=0 width=0 height=0.22 margin="0.07,0" fontsize=12]
        node [fontname="{FONT}" fontcolor="{INK}"]
        edge [color="#9aa4b5" arrowsize=0.35 penwidth=0.8]
        {";".join(statements(graph))}
    }}"""
    drawing = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg"], input=source, text=True))
    drawing.attrib |= {"x": str(left), "y": str(TOP), "width": str(width), "height": str(HEIGHT - TOP - MARGIN)}
    centre = f'x="{left + width / 2}" text-anchor="middle" font-family="{FONT}"'
    return (
        f'<text {centre} y="36" font-size="19" font-weight="bold" fill="{INK}">{title}: {len(graph.node)} nodes</text>'
        f'<text {centre} y="57" font-size="13" fill="{FAINT}">{caption}</text>'
        + ElementTree.tostring(drawing, encoding="unicode")
    )


def main() -> None:
    ElementTree.register_namespace("", "http://www.w3.org/2000/svg")
    with tempfile.TemporaryDirectory() as folder:
        fused = Path(folder, "fused.onnx")
        experts = moe_fuse.fuse(MODEL, fused)["blocks"][0]["experts"]
        before, after = (onnx.load(path).graph for path in (MODEL, fused))
    caption = f"a Mixtral block of {experts} experts, as torch.onnx.export writes it"
    # Its own background keeps it readable on light and dark pages.
    (HERE / "before-after.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}">'
        f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="12" fill="#fbfcfd" stroke="#d5d9e0"/>'
        + panel(before, MARGIN, BEFORE_WIDTH, 0.1, "Before", caption)
        + f'<path d="M{AFTER_LEFT - 48} {HEIGHT / 2} h36 m-12 -12 l12 12 l-12 12" fill="none" stroke="#1d55c4" '
        'stroke-width="4" stroke-linecap="round" stroke-linejoin="round"/>'
        + panel(after, AFTER_LEFT, WIDTH - AFTER_LEFT - MARGIN, 0.28, "After", "for any number of experts")
        + "</svg>\n"
    )


if __name__ == "__main__":
    main()
