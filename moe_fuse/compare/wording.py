"""The words and number formats that the terminal and the page share."""

import decimal
import math

from moe_fuse.compare.results import Diff


def explanation(result: Diff) -> str:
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
