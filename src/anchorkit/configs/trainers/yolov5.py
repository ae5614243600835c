"""YOLOv5 and YOLOv7: the anchors in the model YAML, and what the flags and the hyp file add.

The YAML has no key for the input size, so a comment above the anchors records it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    OTA_ASSUMPTION,
    Assumptions,
    Description,
    ReadOptions,
    assumed_size,
    whole_cells,
)
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import MAX_ANCHORS, Node, literal, rewrite
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainer import Command, SizeFlags, Trainer
from anchorkit.configs.trainers import ultralytics
from anchorkit.configs.trainers.model_yaml import YamlLayers
from anchorkit.configs.trainers.model_yaml.layers import (
    PLAIN_HEADS,
    STOCK_HEADS,
    Layer,
    LayerGraph,
    parse_layers,
)
from anchorkit.configs.trainers.model_yaml.modules import YOLOV7_MODULES, Dialect, anchor_head
from anchorkit.configs.trainers.model_yaml.strides import find_levels
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.anchors import Level, in_order_of
from anchorkit.detector.assigners import Ratio
from anchorkit.detector.assigners.shape import V5_HYP
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.errors import Problem
from anchorkit.geometry.placement import MAX_SIDE_PX, Resize

_FLAGS = "--cfg {config} --data {data} --img {size}"
_V5_COMMAND = Command(
    f"python train.py {_FLAGS}",
    fine_tuning="--weights {weights}",
    from_scratch="--weights ''",
    data_suffixes=(".yaml", ".yml"),
    stock_weights=(("yolov5[nsmlx](6|-seg)?", r"\g<0>.pt"),),
    other_weights="WEIGHTS.pt",
)
_V7_WEIGHTS = (
    ("yolov7[-_]tiny", "yolov7-tiny.pt"),
    ("yolov7(x|-w6|-e6e?|-d6)?", r"\g<0>_training.pt"),
)
# By the detection layer, which train.py cannot train.
_OTHER_SCRIPTS = {"IAuxDetect": "train_aux.py", "Segment": "segment/train.py"}

YOLOV5 = Trainer(
    "YOLOv5",
    equal_counts=True,
    order_check="mean_area",
    refit_recall=0.98,
    takes_hyp=True,
    takes_classes_from_data=True,
    label_loader="yolov5",
    aspect_setting="ar_thr of box_candidates() in utils/augmentations.py",
    size_flags=SizeFlags("--img {size}", "--imgsz {height} {width}"),
    command=_V5_COMMAND,
)
YOLOV7 = replace(
    YOLOV5,
    name="YOLOv7",
    exported_as="yolov7",
    order_check="end_anchors",
    label_loader="yolov7",
    aspect_setting="ar_thr of box_candidates() in utils/datasets.py",
    size_flags=SizeFlags("--img {size}", "--img-size {height} {width}"),
    command=replace(_V5_COMMAND, stock_weights=_V7_WEIGHTS),
)

_DIALECT = Dialect(STOCK_HEADS, anchor_head)

_V7_HYP = V5_HYP | {"obj": 0.7, "cls": 0.3}
_PREPARATION = {
    "stretch": "Stretch the images to {} before training: the trainer keeps their aspect.",
    "none": "Cut the images into tiles of {} before training: the trainer resizes them.",
    "letterbox": "Pad the images to {} before training: the trainer's input is square.",
}
_UNKNOWN_FILE = Path("HYP.yaml")
_MIN_SIDE_PX = 2.0
# The first placeholder is 0 wide, which no ratio or logarithm can take.
_NEARLY_ZERO_PX = 1e-3
_P6_LEVELS = 4
_SIZE_COMMENT = re.compile(
    r"# anchors for --img (\d{1,6})(?: \(input (\d{1,6})x(\d{1,6})\))?(?:, resize (stretch|none))?"
)


class _Input(NamedTuple):
    """`because` says where the size comes from."""

    size_wh: tuple[int, int]
    resize: Resize = "letterbox"
    because: str = "the usual size"


class _Run(NamedTuple):
    """What the file that is given as the hyp file says: a hyp file, or the opt.yaml of a run.

    Attributes:
        hyp: The hyperparameters. None if they are not known.
        hyp_path: What to pass to the trainer's --hyp, which does not take an opt.yaml.
        side: The run's training size.
        multi_scale: The run drew each batch's size from half to 1.5 times `side`.
    """

    hyp: Node | None = None
    hyp_path: Path | None = None
    side: int | None = None
    multi_scale: bool = False


def read(source: ConfigText, options: ReadOptions) -> Description:
    graph = parse_layers(parse_yaml(source))
    if (rows := graph.anchors) is None:
        return ultralytics.read_graph(graph, options)
    solution = find_levels(graph, options.model_strides)
    strides, head, is_count = solution.of_levels, graph.detect.module, type(rows.value) is int
    assumed: Assumptions = list(solution.assumptions)
    listed = _placeholders(rows, strides, assumed) if is_count else _levels(rows, strides)
    trainer = YOLOV7 if any(layer.module in YOLOV7_MODULES for layer in graph.layers) else YOLOV5
    own = _own_input(graph, strides)
    found = training_config(source.path, trainer, _finest_first(listed), options, head, own)
    # The hyp file can show that the trainer is YOLOv7, whose check of the order differs.
    trainer = found.trainer
    anchors = replace(_finest_first(trainer.as_trained(listed)), are_placeholders=is_count)
    problems = [*found.problems, *_repeated_strides(graph.detect, strides)]
    if not is_count and trainer.would_reverse(listed):
        message = f"the rows are out of order for their strides, so {trainer.name} reverses them"
        problems.append(rows.problem("anchor_order", message))
    return replace(
        found,
        detector=found.detector.with_anchors(anchors),
        classes=graph.classes().whole(),
        head_options={"flavour": "v5"} if head in PLAIN_HEADS else None,
        problems=problems,
        assumptions=[*assumed, *found.assumptions],
        layers=YamlLayers(graph, solution, _DIALECT) if solution.of_layers else None,
        anchors_at=graph.anchor_rows,
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    """The channels follow from the anchors by themselves."""
    graph = parse_layers(parse_yaml(source))
    strides = find_levels(graph, config.options.model_strides and config.strides).of_levels
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, strides)]
    node = graph.anchors
    assert node
    if graph.anchor_rows or node is not graph.model.get("anchors"):
        splices = list(rewrite(node, rows))
    else:
        count = Splice(len(source.text[: node.start].rstrip(" \t")), node.end, "")
        splices = [count, source.lines_after(node.end, (f"  - {literal(row)}" for row in rows))]
    if config.classes:
        splices += rewrite(graph.classes(), config.classes)
    is_as_read = not splices and source.text == config.require_file().source.text
    if is_as_read and (config.input_size, config.resize) == _own_input(graph, strides)[:2]:
        return source
    return _with_size_comment(source.spliced(splices), config)


def training_config(
    path: Path,
    trainer: Trainer,
    anchors: AnchorList,
    options: ReadOptions,
    head: str = "Detect",
    own: _Input | None = None,
) -> Description:
    """A model with these anchors as it is trained, without its classes.

    `head` names the detection layer. `own` is the input that the model's file gives.
    """
    assumed: Assumptions = []
    run = _read_run(options.hyp, assumed) if options.hyp else _Run()
    hyp = run.hyp
    is_v7 = trainer is YOLOV7 or bool(hyp and hyp.get("loss_ota"))
    trainer, loss, scale = (YOLOV7, _V7_HYP, 0.9) if is_v7 else (YOLOV5, V5_HYP, 0.5)
    if hyp is None:
        assumed.append(
            f"The hyp file is the default (anchor_t 4, scale {scale}); pass yours if not."
        )
    else:
        if missing := [key for key in ("anchor_t", "scale") if not hyp.get(key)]:
            assumed.append(f"The hyp file has no {' or '.join(missing)}; the default is used.")
        loss = {
            key: hyp.number_at(key, value, 1 if key == "anchor_t" else 0)
            for key, value in loss.items()
        }
        scale = hyp.number_at("scale", scale)
    if is_v7 and (hyp is None or hyp.number_at("loss_ota", 1) == 1):
        assumed.append(OTA_ASSUMPTION)
    own = own or _usual_input(anchors.strides[-1])
    if run.side:
        side = whole_cells(run.side, anchors.strides[-1])
        own = _Input((side, side), own.resize, f"as in {options.hyp}")
    steps = [Scale(1 - scale, (1.1 if is_v7 else 1) + scale), *[Scale(0.5, 1.5)] * run.multi_scale]
    augmentation = Augmentation(tuple(step for step in steps if step != Scale(1, 1)))
    preprocessing = Preprocessing(
        own.size_wh, own.resize, augmentation, _MIN_SIDE_PX, max_aspect=20 if is_v7 else 100
    )
    assert trainer.command
    words = f"python {_OTHER_SCRIPTS.get(head, 'train.py')} {_FLAGS}"
    return Description(
        path=path,
        trainer=replace(trainer, command=replace(trainer.command, words=words, hyp=run.hyp_path)),
        detector=Detector(anchors, Ratio(loss["anchor_t"]), preprocessing),
        loss_settings=dict(loss),
        problems=_anchors_override(hyp),
        assumptions=[*assumed, assumed_size(own.size_wh, own.because)],
        follow=_with_advice,
    )


def _repeated_strides(detect: Layer, strides: list[int]) -> tuple[Problem, ...]:
    if len(set(strides)) == len(strides):
        return ()
    message = (
        f"{detect.module} reads layers {list(detect.sources[: len(strides)])}, whose strides are "
        f"{strides}; if you added or removed a layer, correct these numbers"
    )
    return (detect.row.problem("repeated_stride", message),)


def _finest_first(levels: Sequence[Level]) -> AnchorList:
    return AnchorList.from_levels(sorted(levels, key=lambda level: level.stride))


def _levels(rows: Node, strides: list[int]) -> list[Level]:
    items = rows.items("a row of anchors for each level, or a whole number")
    if not isinstance(items[0].value, list) or len(items) != len(strides):
        raise rows.error(
            f"the detection layer has {len(strides)} levels, so anchors needs {len(strides)} rows "
            "like [10, 13, 16, 30, 33, 23]"
        )
    levels = [Level(stride, row.flat_pairs()) for stride, row in zip(strides, items, strict=True)]
    for row, level in zip(items, levels, strict=True):
        if len(level.anchors) != len(levels[0].anchors):
            raise row.error(
                f"{len(level.anchors)} anchors, but {len(levels[0].anchors)} in the first row; "
                "every row needs the same number"
            )
    return levels


def _placeholders(count: Node, strides: list[int], assumed: Assumptions) -> list[Level]:
    if count.whole() > MAX_ANCHORS:
        raise count.error(f"over {MAX_ANCHORS:,} anchors")
    assumed.append(
        f"anchors: {count.value} gives only a count; these are the trainer's placeholders, which "
        "AutoAnchor is meant to replace."
    )
    pairs = [[2 * i or _NEARLY_ZERO_PX, 2 * i + 1] for i in range(count.value)]
    return [Level(stride, pairs) for stride in strides]


def _usual_input(coarsest_stride: int) -> _Input:
    """The P6 models are made for 1280 px."""
    return _Input((1280, 1280) if coarsest_stride == 64 else (640, 640))


def _own_input(graph: LayerGraph, strides: list[int]) -> _Input:
    """What the comment says, or else the size that the anchors were most likely made for."""
    match, stride = _SIZE_COMMENT.search(graph.model.source.text), max(strides)
    if not match:
        is_made_for_stride = graph.anchor_rows and len(strides) >= _P6_LEVELS
        return _usual_input(stride) if is_made_for_stride else _Input((640, 640))
    img = int(match[1])
    w, h = int(match[2] or img), int(match[3] or img)
    # A user who edits only the flag means a square of that size.
    w, h = (w, h) if max(w, h) == img else (img, img)
    size_wh = whole_cells(w, stride), whole_cells(h, stride)
    resize = cast(Resize, match[4] or "letterbox")
    return _Input(size_wh, resize, "as the comment above the anchors says")


def _with_size_comment(source: ConfigText, config: Config) -> ConfigText:
    """Updates the comment, or adds it on a line of its own above the list of anchors."""
    w, h = config.input_size
    # --img takes the longer side, so a size that is not square is also written out.
    comment = f"# anchors for --img {max(w, h)}" + f" (input {w}x{h})" * (w != h)
    comment += f", resize {config.resize}" * (config.resize != "letterbox")
    if updates := [Splice(*old.span(), comment) for old in _SIZE_COMMENT.finditer(source.text)]:
        return source.spliced(updates)
    anchors = parse_layers(parse_yaml(source)).anchors
    assert anchors
    start = anchors.start - source.column(anchors.start)
    line = source.text[start : anchors.start]
    indent = line[: len(line) - len(line.lstrip(" "))]
    return source.spliced([Splice(start, start, indent + comment + source.newline)])


def _read_run(given: Path, assumed: Assumptions) -> _Run:
    tree = parse_yaml(ConfigText.read(given))
    # YOLOv7 lists two sizes, for training and for testing.
    size = tree.get("imgsz") or tree.get("img_size")
    side = (size.get(0) or size).whole() if size else None
    if size and side and side > MAX_SIDE_PX:
        raise size.unexpected(f"{MAX_SIDE_PX:,} or less")
    inner = tree.child("hyp")
    values, path = _of_run(inner, assumed) if inner else (tree, given)
    if values and (
        values.value.keys().isdisjoint({*V5_HYP, "scale", "lr0", "anchors"})
        or values.get("backbone")
    ):
        raise values.error("not a hyp file; expected keys such as anchor_t and scale")
    return _Run(values, path, side, tree.at("multi_scale") is True)


def _of_run(hyp: Node, assumed: Assumptions) -> tuple[Node | None, Path]:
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
        assumed.append(f"The run's hyp file, {hyp.text or 'hyp.yaml'}, was not found.")
        return None, _UNKNOWN_FILE
    return parse_yaml(ConfigText.read(path)), path


def _anchors_override(hyp: Node | None) -> tuple[Problem, ...]:
    count = hyp and hyp.get("anchors")
    if not (count and count.value):
        return ()
    message = (
        "anchors: in the hyp file makes the trainer drop the model's anchors; delete this line"
    )
    return (count.problem("hyp_overrides_anchors", message),)


def _with_advice(found: Description) -> Description:
    (w, h), resize = found.detector.input_size, found.detector.preprocessing.resize
    if resize != "letterbox" or w != h:
        found = found.advising(_PREPARATION[resize].format(f"{w}x{h}"))
    folder = found.path.absolute().parent
    if folder.name == "training" and folder.with_name("deploy").is_dir():
        return found.advising(
            "The model's YAML in cfg/deploy has its own copy of the anchors. Give it the same ones "
            "before you reparameterise the model."
        )
    return found
