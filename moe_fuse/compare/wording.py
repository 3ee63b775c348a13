"""The words and number formats that the terminal and the page share."""

import decimal
import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from moe_fuse.compare.results import Diff, OutputDiff
    from moe_fuse.report import BlockReport

_LISTED_OUTPUTS = 6  # a KV cache adds two outputs per layer


class Outputs(NamedTuple):
    listed: list["OutputDiff"]
    rest: list["OutputDiff"]


def printable(words: str) -> str:
    """Names come from models, so control characters are spelled out, not sent to a terminal or a browser."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in words)


def by_interest(outputs: list["OutputDiff"]) -> Outputs:
    """All of a few outputs; of many, the first and the worst."""
    if len(outputs) > _LISTED_OUTPUTS:
        outputs = [outputs[0], *sorted(outputs[1:], key=lambda output: (output["passed"], -output["error"]))]
    return Outputs(outputs[:_LISTED_OUTPUTS], outputs[_LISTED_OUTPUTS:])


def expert_count(block: "BlockReport") -> str | None:
    return f"top {block['top_k']} of {block['experts']}" if block["experts"] and block["top_k"] else None


def stored_weights(block: "BlockReport") -> str | None:
    return f"{block.get('weights')} (lossy)" if block.get("lossy") else block.get("weights")


def structure(block: "BlockReport") -> str:
    return " \N{MIDDLE DOT} ".join(filter(None, [expert_count(block), block.get("description"), stored_weights(block)]))


def explanation(result: "Diff") -> str:
    """One sentence on the verdict, which names the first fault."""
    position = result["first_departure"]
    if position is not None and (block := result["blocks"][position]["measured"]):
        fault = block.get("problem") or _excess(block["error"], block["tolerance"])
        return f"block {position} (node {result['blocks'][position]['report']['node']}) departs first: {fault}."
    for output in result["outputs"]:
        if not output["passed"]:
            fault = output.get("problem") or _excess(output["error"], output["tolerance"])
            return f"the output {output['name']} differs: {fault}."
    compared = "output and block" if any(block["measured"] for block in result["blocks"]) else "output"
    return f"every {compared} is within its tolerance, token by token."


def percentage(share: float | None) -> str | None:
    """Rounded down, so that 100% means all."""
    return None if share is None else f"{math.floor(share * 1000) / 10:g}%"


def rounded_up(error: float) -> str:
    """Two digits, which would pass if given as the tolerance."""
    return f"{float(decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(error)):.1e}"


def _excess(error: float, tolerance: float) -> str:
    return f"the worst token's error is {rounded_up(error)}, and the tolerance is {tolerance:.1e}"
