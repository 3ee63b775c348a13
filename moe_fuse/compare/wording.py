"""The words and number formats that the terminal and the page share."""

import decimal
import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from moe_fuse.compare.results import BlockErrors, Diff, OutputDiff, TextFigures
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


def explanation(result: "Diff") -> list[str]:
    """The verdict in one sentence, which names the first fault. More sentences describe that fault."""
    position = result["first_departure"]
    if position is not None and (block := result["blocks"][position]["measured"]):
        sentences = [f"Block {position} departs first, at node {result['blocks'][position]['report']['node']}."]
        sentences.append(_fault(block))
        if "suspect_expert" in block:
            blame = "The worst is" if "worst_token_error" in block else "Every token past the tolerance went to"
            sentences.append(f"{blame} expert {block['suspect_expert']}.")
        return sentences + _trial(block)
    for output in result["outputs"]:
        if not output["passed"]:
            return [f"The output {output['name']} differs.", _fault(output), *_trial(output)]
    compared = "output and block" if any(block["measured"] for block in result["blocks"]) else "output"
    is_lossy = any("worst_token_error" in output for output in result["outputs"])
    return [f"Every {compared} is within its tolerance{'' if is_lossy else ', token by token'}."]


def text_figures(text: "TextFigures") -> dict[str, str]:
    return {
        "Perplexity": f"{text['original_perplexity']:.3f} \N{RIGHTWARDS ARROW} {text['fused_perplexity']:.3f}",
        "KL divergence": f"{text['kl_mean']:.2g} on average, {text['kl_99']:.2g} at the 99th percentile",
        "Equal top tokens": f"{percentage(text['top1_agreement'])} of {text['tokens']:,}",
    }


def changed_routing(result: "Diff", position: int) -> str | None:
    share = result["text"]["changed_routing"][position]
    return None if share is None else f"{share:.2%}"


def percentage(share: float | None) -> str | None:
    """Rounded down, so that 100% means all."""
    return None if share is None else f"{math.floor(share * 1000) / 10:g}%"


def rounded_up(error: float) -> str:
    """Two digits, which would pass if given as the tolerance."""
    return f"{float(decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(error)):.1e}"


def _trial(failed: "BlockErrors | OutputDiff") -> list[str]:
    return [f"It shows with {failed['trial']}."] if "trial" in failed else []


def _fault(failed: "BlockErrors | OutputDiff") -> str:
    if problem := failed.get("problem"):
        return f"{problem[0].upper()}{problem[1:]}."
    error = "error" if "worst_token_error" in failed else "worst token's error"
    return f"The {error} is {rounded_up(failed['error'])}, and the tolerance is {failed['tolerance']:.1e}."
