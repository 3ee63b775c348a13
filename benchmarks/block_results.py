"""The modes that are timed, and their results as a table and a plot."""

import sys
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from moe_fuse.operators.definitions import Compute, WeightChoice

_PEER_SLACK = 3  # a peer's error is its own affair, unless it shows that the peer computed something else


class Mode(NamedTuple):
    name: str
    weights: WeightChoice
    compute: Compute
    error: float | None  # the most that is allowed; None means that of QMoE
    bits: int  # of QMoE; with none, onnxruntime's peers are the loop form and MoE
    torch_type: str | None
    ggml_type: str

    def check(self, errors: dict[str, float]) -> None:
        """No speed is shown for a wrong answer."""
        bound = self.error or errors["QMoE"]
        for name, error in errors.items():
            if not error <= min(bound * (1 if name == "moe-fuse" else _PEER_SLACK), 0.2):
                sys.exit(f"{self.name}: {name} errs by {error:.1e}, where {bound:.1e} is allowed")


MODES = {
    mode.name: mode
    for mode in (
        Mode("exact", "auto", "fp32", 5e-6, 0, "float32", "f32"),
        Mode("bf16", "bf16", "bf16", 6e-3, 0, "bfloat16", "bf16"),
        Mode("int8", "int8", "int8", 2e-2, 8, None, "q8_0"),
        Mode("int4", "int4", "int8", None, 4, None, "q4_0"),
    )
}
_COLOURS = {"loop": "#4477aa", "MoE": "#66ccee", "QMoE": "#66ccee", "PyTorch": "#ccbb44", "ggml": "#228833"}


class Timing(NamedTuple):
    seconds: float
    error: float


class Cell(NamedTuple):
    mode: Mode
    tokens: int
    ours: Timing
    peers: dict[str, Timing]
    bytes: float  # of the weights that a call reaches
    operations: int

    def limit(self, best: dict[str, float]) -> float:
        """Seconds: the longer of reading and multiplying, each at the machine's best."""
        return max(self.bytes / best["read"], self.operations / best[self.mode.compute])


def print_table(cells: list[Cell], best: dict[str, float]) -> None:
    """In Markdown. A peer's column holds its time as a multiple of ours, so a cell that we lose is below 1."""
    peers = [name for name in _COLOURS if any(name in cell.peers for cell in cells)]
    headings = ("Tokens", "Error", "ms", "GB/s", "GFLOP/s", "Of limit", *peers)
    table = Table("Mode", *(Column(heading, justify="right") for heading in headings), box=box.MARKDOWN)
    for cell in cells:
        mode, tokens, (seconds, error), timings, read, operations = cell
        ratios = {name: timing.seconds / seconds for name, timing in timings.items()}
        shown = {name: f"{ratio:.2f}x" + (" (lost)" if ratio < 1 else "") for name, ratio in ratios.items()}
        rates = f"{read / seconds / 1e9:.1f}", f"{operations / seconds / 1e9:.0f}", f"{cell.limit(best) / seconds:.0%}"
        table.add_row(
            mode.name, str(tokens), f"{error:.1e}", f"{seconds * 1e3:.2f}", *rates, *(shown.get(n, "") for n in peers)
        )
    Console(width=160).print(table)


def draw(cells: list[Cell], best: dict[str, float], title: str, path: Path) -> None:
    """A panel for each mode. Bars are speeds, as shares of the limit."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    modes = list(dict.fromkeys(cell.mode for cell in cells))
    figure = Figure((3.1 * len(modes) + 1, 3.8), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for mode, panel in zip(modes, panels, strict=True):
        own = [cell for cell in cells if cell.mode == mode]
        names = ["moe-fuse", *own[0].peers]
        width = 0.84 / len(names)
        for place, name in enumerate(names):
            centres = [group + (place + 0.5) * width - 0.42 for group in range(len(own))]
            shares = [cell.limit(best) / cell.peers.get(name, cell.ours).seconds for cell in own]
            bars = panel.bar(centres, shares, width, label=name, color=_COLOURS.get(name, "#cc3311"))
            if not place:
                panel.bar_label(bars, [f"{cell.ours.seconds * 1e3:.3g} ms" for cell in own], fontsize=7)
        panel.set_xticks(range(len(own)), [str(cell.tokens) for cell in own])
        panel.set(title=mode.name, xlabel="tokens")
        panel.margins(x=0.09)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, frameon=False, fontsize=8)
    panels[0].set_ylabel("speed, as a share of the limit")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=120)
