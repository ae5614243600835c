"""The file that is given as the hyp file: a hyp file, or the opt.yaml that a run leaves."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from anchorkit.configs.options import ReadOptions
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.detector.assigners.shape import V5_HYP
from anchorkit.geometry.placement import MAX_SIDE_PX

_UNKNOWN_FILE = Path("HYP.yaml")


@dataclass(frozen=True)
class Hyp:
    """What the file says.

    Attributes:
        values: The hyperparameters. None if they are not known.
        path: What to pass to the trainer's --hyp, which does not take an opt.yaml.
        side: The run's training size.
        multi_scale: The run drew each batch's size from half to 1.5 times `side`.
    """

    values: Node | None = None
    path: Path | None = None
    side: int | None = None
    multi_scale: bool = False


def read_hyp(options: ReadOptions) -> Hyp:
    if options.hyp is None:
        return Hyp()
    tree = parse_yaml(ConfigText.read(options.hyp))
    # YOLOv7 lists two sizes, for training and for testing.
    size = tree.get("imgsz") or tree.get("img_size")
    side = (size.get(0) or size).whole() if size else None
    if size and side and side > MAX_SIDE_PX:
        raise size.unexpected(f"{MAX_SIDE_PX:,} or less")
    inner = tree.child("hyp")
    values, path = _of_run(inner, options) if inner else (tree, options.hyp)
    if values and (
        values.value.keys().isdisjoint({*V5_HYP, "scale", "lr0", "anchors"})
        or values.get("backbone")
    ):
        raise values.error("not a hyp file; expected keys such as anchor_t and scale")
    return Hyp(values, path, side, tree.at("multi_scale") is True)


def _of_run(hyp: Node, options: ReadOptions) -> tuple[Node | None, Path]:
    """The values and the file of an opt.yaml's `hyp`. A run keeps a copy of that file beside it."""
    folder = hyp.source.path.parent
    candidates = [folder / "hyp.yaml"]
    if isinstance(hyp.value, str):
        # The path starts in the trainer's folder, and a run is kept somewhere below that.
        name = hyp.value.replace("\\", "/")
        candidates[:0] = [above / name for above in (folder, *folder.absolute().parents, Path())]
    path = next(filter(os.path.isfile, candidates), None)
    if isinstance(hyp.value, dict):
        return hyp, path or _UNKNOWN_FILE
    if path is None:
        options.assume(f"The run's hyp file, {hyp.text or 'hyp.yaml'}, was not found.")
        return None, _UNKNOWN_FILE
    return parse_yaml(ConfigText.read(path)), path
