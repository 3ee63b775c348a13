"""The geometry of the page's two charts. Positions are percentages, so that the charts fit any width."""

import bisect
import math
from collections.abc import Mapping
from typing import NamedTuple

from moe_fuse.compare.results import BlockErrors

_SMALLEST_ERROR = 1e-9  # far below float32's rounding; an error of 0 is drawn here
_MOST_LABELS = 16
_MOST_DECADES = 8
_NUMBERED_EXPERTS = 32  # up to this many, a cell has room for its count
# Where each shade of the heat map ends, as a multiple of an even share of the block's tokens.
_SHADE_LIMITS = (0.25, 0.5, 0.8, 1.25, 2, 4)


class Point(NamedTuple):
    position: int
    block: BlockErrors
    labelled: bool
    left: float
    x: float
    right: float
    own: float
    accumulated: float
    tolerance: float


class ErrorChart(NamedTuple):
    points: list[Point]
    decades: dict[int, float]  # the height of each labelled power of ten


class Cell(NamedTuple):
    tokens: int
    shade: int | None  # None if no token came
    suspect: bool


class HeatMap(NamedTuple):
    rows: dict[int, list[Cell]]
    experts: int
    label_step: int
    numbered: bool
    shade_limits: tuple[float, ...] = _SHADE_LIMITS


def error_chart(blocks: Mapping[int, BlockErrors]) -> ErrorChart:
    def exponent(error: float) -> float:
        return math.log10(max(error, _SMALLEST_ERROR))

    def heights(block: BlockErrors) -> list[float]:
        return [exponent(error) for error in (block["error"], block["accumulated_error"], block["tolerance"])]

    drawn = [height for block in blocks.values() for height in heights(block)]
    low, high = math.floor(min(drawn)), math.floor(max(drawn)) + 1

    def y(height: float) -> float:
        return round(100 * (high - height) / (high - low), 2)

    width, step = 100 / len(blocks), _label_step(len(blocks))
    points = []
    for column, (position, block) in enumerate(blocks.items()):
        left, x, right = (round((column + part) * width, 2) for part in (0, 0.5, 1))
        points.append(Point(position, block, column % step == 0, left, x, right, *map(y, heights(block))))
    decades = range(low, high + 1, math.ceil((high - low) / _MOST_DECADES))
    return ErrorChart(points, {decade: y(decade) for decade in decades})


def heat_map(blocks: Mapping[int, BlockErrors]) -> HeatMap:
    rows = {position: _cells(block) for position, block in blocks.items()}
    experts = max(map(len, rows.values()))
    return HeatMap(rows, experts, _label_step(experts), experts <= _NUMBERED_EXPERTS)


def _cells(block: BlockErrors) -> list[Cell]:
    counts, suspect = block["tokens_per_expert"], block.get("suspect_expert")
    even = sum(counts) / len(counts)
    return [
        Cell(count, bisect.bisect(_SHADE_LIMITS, count / even) if count else None, expert == suspect)
        for expert, count in enumerate(counts)
    ]


def _label_step(columns: int) -> int:
    """The power of two that leaves few enough labels."""
    return 1 << (math.ceil(columns / _MOST_LABELS) - 1).bit_length()
