"""Writes api.md from the docstrings of the public names. Run it after you change one."""

import ast
import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module
from pathlib import Path

import anchorkit

PAGE = Path(__file__).with_name("api.md")
PUBLIC = {
    "anchorkit": anchorkit.__all__,
    "anchorkit.datasets": ["LabelQuirk", "Summary", "summarise"],
    "anchorkit.export": ["export_anchors"],
    "anchorkit.head": ["BestShape", "Placement", "Ratio"],
    "anchorkit.inference": ["DetectionRun", "ImageDetections", "compare", "detect_files"],
    "anchorkit.nn": ["Loss", "YoloLoss"],
}


def public_objects():
    """(name, object) for each public name, and after a class for each documented member."""
    for module, names in PUBLIC.items():
        for name in sorted(names, key=lambda name: (name[0].isupper(), name)):
            found = getattr(import_module(module), name)
            yield f"{module.replace('anchorkit', 'ak', module == 'anchorkit')}.{name}", found
            if inspect.isclass(found):
                yield from ((f"{name}.{key}", member) for key, member in _members(found))


def _members(cls):
    own = (base for base in reversed(cls.__mro__) if base.__module__.startswith("anchorkit"))
    for key, member in {k: v for base in own for k, v in vars(base).items()}.items():
        kinds = property | cached_property | classmethod
        is_code = isinstance(member, kinds) or inspect.isfunction(member)
        if is_code and member.__doc__ and not key.startswith("_"):
            yield key, getattr(member, "__func__", member)


def _signature(found):
    """The parameters as the source has them, without their types."""
    function = vars(found).get("__init__") if inspect.isclass(found) else found
    # The constructors that `dataclass` writes are of results, which callers do not make.
    if not inspect.isfunction(function) or function.__code__.co_filename.startswith("<"):
        return ""
    parameters = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    parameters.args = [arg for arg in parameters.args if arg.arg not in ("self", "cls")]
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(parameters)})"


def _markdown(docstring):
    prose, *sections = re.split(r"^([A-Z][a-z]+):\n", docstring, flags=re.M)
    yield prose.strip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            yield f"```pycon\n{re.sub(' *# doctest: .*', '', body)}\n```"
        elif title == "Returns":
            yield f"Returns: {body}"
        else:
            items = re.sub(r"^([\w*, ]+): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.M)
            yield f"{title}:\n\n{items}"


def page():
    parts = [
        "# API reference",
        "Made from the docstrings by `python docs/make_api.py`. The examples assume "
        "`import anchorkit as ak`,\n`import numpy as np` and the files of `anchorkit demo demo`.",
    ]
    for name, found in public_objects():
        parts.append(f"{'###' if name[0].isupper() else '##'} `{name}`")
        if signature := _signature(found):
            parts.append(f"`{name.rpartition('.')[2]}{signature}`")
        parts += _markdown(inspect.cleandoc(found.__doc__))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
