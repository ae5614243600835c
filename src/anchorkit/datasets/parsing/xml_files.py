"""XML into trees and columns. Entities are never expanded and nothing is fetched."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from lxml import etree

from anchorkit.datasets import limits
from anchorkit.datasets.parsing.text import utf8
from anchorkit.datasets.rows import UNREADABLE, ParseProblem
from anchorkit.errors import DatasetError

Element: TypeAlias = Any


def _parse(data: bytes) -> Element:
    """The root element, with namespaces removed."""
    limits.check_entities(data)
    try:
        try:
            root = etree.fromstring(data, _parser())
        except etree.XMLSyntaxError:
            # Tools save in the system's code page whatever they declare, or declare nothing. And
            # scripts paste names like "R&D.jpg" in as they are.
            text = re.sub(rb"&(?!#?\w+;)", b"&amp;", utf8(data).lstrip())
            root = etree.fromstring(_without_declaration(text), _parser())
    except etree.XMLSyntaxError as error:
        reason = "it is empty" if not data.strip() else error.msg
        raise DatasetError(f"not valid XML, or cut short: {reason}") from None
    if root.nsmap:
        for element in root.iter("{*}*"):
            element.tag = element.tag.rpartition("}")[2]
    return root


def parse_many(contents: Sequence[bytes]) -> tuple[Element, list[ParseProblem]]:
    """One tree, `<files><file>...</file>...</files>`. An unreadable file's `<file>` is empty.

    One parse of the joined files costs less than one for each, and frees the interpreter longer.
    """
    joined = b"</file><file>".join(map(_without_declaration, contents))
    if b"xmlns" not in joined:
        try:
            files = etree.fromstring(b"<files><file>%b</file></files>" % joined, _parser())
            if len(files) == len(contents) and all(len(file) == 1 for file in files):
                return files, []
        except etree.XMLSyntaxError:
            pass
    files, problems = etree.Element("files"), []
    for i, content in enumerate(contents):
        file = etree.SubElement(files, "file")
        try:
            file.append(_parse(content))
        except DatasetError as error:
            problems.append(ParseProblem(UNREADABLE, str(error), i))
    return files, problems


def select(element: Element, path: str) -> Any:
    return element.xpath(path, smart_strings=False)


def column(root: Element, owners: str, count: int, value: str) -> list[str]:
    """The text at `value` below each of the `count` elements at `owners`; "" where there is none.

    `value` must select one node at most, or the column would not line up with its owners.
    """
    found: list[str] = select(root, f"{owners}/{value}")
    if len(found) in (0, count):
        return found or [""] * count
    text_of = etree.XPath(f"string({value})")
    return [str(text_of(owner)) for owner in select(root, owners)]


def _without_declaration(data: bytes) -> bytes:
    """Text in another encoding then fails to parse as UTF-8, rather than being misread."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    return data[data.find(b"?>") + 2 :] if data.startswith(b"<?xml ") else data


def _parser() -> Any:
    # Not collect_ids=False: as a side effect, libxml2 would open the DTD that a file names.
    return etree.XMLParser(
        resolve_entities=False,
        no_network=True,
        remove_blank_text=True,
        remove_comments=True,
        remove_pis=True,
    )
