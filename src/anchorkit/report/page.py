"""A result as a page that works offline, a fragment for a notebook, or a plot in a file."""

from __future__ import annotations

import os
from base64 import b64encode
from collections.abc import Iterable, Sequence
from itertools import groupby
from os import PathLike
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from anchorkit.errors import AnchorkitError, require_type
from anchorkit.files import AnyPath
from anchorkit.report import plots, sections
from anchorkit.report.blocks import Block, as_text


def save_report(
    result: sections.Result,
    path: AnyPath,
    *,
    title: str = "anchorkit report",
    steps: Sequence[str] = (),
    thumbnails: bool = False,
) -> None:
    """Writes a result as one HTML page, which has no scripts and works offline.

    Args:
        result: What `plan`, `check`, `tune`, `evaluate`, `fit` or `sweep` returned.
        path: A file name that ends in `.html`.
        title: The page's heading.
        steps: Sentences for the list "What to do".
        thumbnails: Also show the worst boxes. The page then holds parts of your images.

    Raises:
        AnchorkitError: If the file has another suffix or cannot be written.

    Examples:
        >>> ak.save_report(ak.check("demo/labels", "demo/model.yaml"), "report.html")
    """
    path = _checked(result, path, ".html", ".htm")
    blocks = sections.of_result(result, steps, thumbnails)
    _write(path, _render("page.html", blocks, title).encode())


def save_plot(result: sections.Result, path: AnyPath) -> None:
    """Writes a result's main plot, such as the sizes of the boxes with the anchors over them.

    Args:
        result: What `plan`, `check`, `tune`, `evaluate`, `fit` or `sweep` returned.
        path: A file name that ends in `.png` or `.svg`.

    Raises:
        AnchorkitError: If the file has another suffix, cannot be written, or is already there and
            is not such a plot.

    Examples:
        >>> ak.save_plot(ak.check("demo/labels", "demo/model.yaml"), "anchors.svg")
    """
    path = _checked(result, path, ".png", ".svg")
    if os.path.isfile(path) and os.path.getsize(path) and not plots.is_plot(path):
        raise AnchorkitError(f"{path} is not a plot from anchorkit, so it is not replaced")
    _write(path, plots.encoded(sections.main_plot(result), path.suffix[1:].lower()))


def fragment(result: sections.Result) -> str:
    return _render("blocks.html", sections.of_result(result), "")


def _checked(result: object, path: AnyPath, *suffixes: str) -> Path:
    require_type("result", result, sections.Result, "the result of a call such as plan or check")
    require_type("path", path, str | PathLike, "a file name")
    if Path(path).suffix.lower() not in suffixes:
        raise AnchorkitError(f"{path} must end in {' or '.join(suffixes)}")
    return Path(path)


def _write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise AnchorkitError(f"{path}: cannot be written: {error.strerror}") from None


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
