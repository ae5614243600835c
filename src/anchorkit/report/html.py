"""Blocks as HTML: a whole page that works offline, or a fragment for a notebook."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from anchorkit.report import sections
from anchorkit.report.blocks import Block, as_text


def page(title: str, blocks: Iterable[Block]) -> str:
    return _render("page.html", blocks, title)


def fragment(result: sections.Result) -> str:
    return _render("blocks.html", sections.of_result(result), "")


def _render(template: str, blocks: Iterable[Block], title: str) -> str:
    environment = Environment(
        loader=PackageLoader("anchorkit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    runs = [(kind.__name__, list(run)) for kind, run in groupby(blocks, type)]
    html = environment.get_template(template).render(title=title, runs=runs)
    return as_text(html.replace("\r\n", "\n"))
