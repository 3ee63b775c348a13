"""The result of `diff` as one self-contained page, without scripts."""

from pathlib import Path

import jinja2
from markupsafe import Markup
from rich.filesize import decimal

from moe_fuse.compare import wording
from moe_fuse.compare.page import charts
from moe_fuse.compare.results import Diff


def html_report(result: Diff) -> str:
    """Names from the models are escaped, so they stay text whatever they hold."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=decimal,
        thousands="{:,}".format,
        error="{:.1e}".format,
        file_name=lambda path: Path(path).name,
        changed_routing=wording.changed_routing,
        percentage=wording.percentage,
        rounded_up=wording.rounded_up,
        structure=wording.structure,
    )
    measured = {position: block["measured"] for position, block in enumerate(result["blocks"]) if block["measured"]}
    return environment.get_template("report.html").render(
        result=result,
        explanation=wording.explanation(result),
        text=wording.text_figures(result["text"]) if "text" in result else {},
        outputs=wording.by_interest(result["outputs"]),
        counts=[count for block in measured.values() for count in block["tokens_per_expert"]],
        chart=charts.error_chart(measured) if measured else None,
        heat_map=charts.heat_map(measured) if measured else None,
    )


def _visible(value: object) -> object:
    if value is None:
        return "\N{EN DASH}"
    return wording.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
