"""A model YAML as a `Config`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from anchorkit.configs.trainers.model_yaml.layers import PLAIN_HEADS, Layer, parse_layers
from anchorkit.configs.trainers.model_yaml.levels import YamlLayers
from anchorkit.configs.trainers.model_yaml.modules import YOLOV7_MODULES
from anchorkit.configs.trainers.model_yaml.strides import find_levels
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.anchors import Level, in_order_of
from anchorkit.detector.assigners import Ratio
from anchorkit.detector.assigners.shape import V5_HYP
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.errors import Problem
from anchorkit.geometry.placement import MAX_SIDE_PX, Resize

# The first placeholder is 0 wide, which no ratio or logarithm can take.
_NEARLY_ZERO_PX = 1e-3


class RecordedInput(NamedTuple):
    """What the comment says. `size` is (w, h)."""

    size: tuple[int, int] | None
    resize: Resize


NOTHING_RECORDED = RecordedInput(None, "letterbox")


def read(source: ConfigText, options: ReadOptions) -> Description:
    graph = parse_layers(parse_yaml(source))
    if graph.is_anchor_free:
        return ultralytics.read_graph(graph, options)
    rows = graph.anchors()
    detect = find_levels(graph, options.model_strides)
    assumed: Assumptions = list(detect.assumptions)
    is_yolov7 = any(layer.module in YOLOV7_MODULES for layer in graph.layers)
    is_count = type(rows.value) is int
    listed = (
        _placeholders(rows, detect.strides, assumed) if is_count else _levels(rows, detect.strides)
    )
    config = training_config(
        source.path,
        YOLOV7 if is_yolov7 else YOLOV5,
        _finest_first(listed),
        usual_side(detect.strides, rows),
        options,
        module=graph.detect.module,
        recorded=recorded_input(source, max(detect.strides)),
    )
    # The hyp file can show that the trainer is YOLOv7, whose check of the order differs.
    trainer = config.trainer
    anchors = replace(_finest_first(trainer.as_trained(listed)), are_placeholders=is_count)
    problems = [*config.problems, *_repeated_strides(graph.detect, detect.strides)]
    if not is_count and trainer.would_reverse(listed):
        message = f"the rows are out of order for their strides, so {trainer.name} reverses them"
        problems.append(rows.problem("anchor_order", message))
    return replace(
        config,
        detector=config.detector.with_anchors(anchors),
        classes=graph.classes().whole(),
        head_options={"flavour": "v5"} if graph.detect.module in PLAIN_HEADS else None,
        problems=problems,
        assumptions=[*assumed, *config.assumptions],
        layers=YamlLayers(graph, detect) if detect.layer_strides else None,
        anchors_at=None if is_count else rows,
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


def write(source: ConfigText, config: Config) -> ConfigText:
    graph = parse_layers(parse_yaml(source))
    node = graph.anchors()
    detect = find_levels(graph, config.options.model_strides and config.strides)
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, detect.strides)]
    if isinstance(node.value, list) or node is not graph.model.get("anchors"):
        splices = list(rewrite(node, rows))
    else:
        splices = _in_place_of_count(node, [f"- {literal(row)}" for row in rows])
    if config.classes:
        splices += rewrite(graph.classes(), config.classes)
    recorded = recorded_input(source, max(detect.strides))
    assumed = recorded.size or (usual_side(detect.strides, node),) * 2, recorded.resize
    is_as_read = source.text == config.require_file().source.text
    if is_as_read and not splices and (config.input_size, config.resize) == assumed:
        return source
    written = source.spliced(splices)
    node = parse_layers(parse_yaml(written)).anchors()
    return written.spliced(record_size(node, config.input_size, config.resize))


def _in_place_of_count(count: Node, lines: list[str]) -> list[Splice]:
    source = count.source
    start = len(source.text[: count.start].rstrip(" \t"))
    return [
        Splice(start, count.end, ""),
        source.lines_after(count.end, (f"  {line}" for line in lines)),
    ]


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
    order_check="end_anchors",
    label_loader="yolov7",
    aspect_setting="ar_thr of box_candidates() in utils/datasets.py",
    size_flags=SizeFlags("--img {size}", "--img-size {height} {width}"),
    command=replace(_V5_COMMAND, stock_weights=_V7_WEIGHTS),
)

_V7_HYP = V5_HYP | {"obj": 0.7, "cls": 0.3}
_MIN_SIDE_PX = 2.0


def training_config(
    path: Path,
    trainer: Trainer,
    anchors: AnchorList,
    side: int,
    options: ReadOptions,
    *,
    module: str = "Detect",
    recorded: RecordedInput = NOTHING_RECORDED,
) -> Description:
    """A config without classes.

    `side` is the input size if nothing else gives one. `module` names the detection layer.
    """
    assumed: Assumptions = []
    run = read_hyp(options, assumed)
    hyp = run.values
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
    stride, own_wh, because = anchors.strides[-1], (side, side), "the usual size"
    if run.side:
        side = whole_cells(run.side, stride)
        own_wh, because = (side, side), f"as in {options.hyp}"
    elif recorded.size:
        own_wh, because = recorded.size, "as the comment above the anchors says"
    assumed.append(assumed_size(own_wh, because))
    steps = [Scale(1 - scale, (1.1 if is_v7 else 1) + scale), *[Scale(0.5, 1.5)] * run.multi_scale]
    augmentation = Augmentation(tuple(step for step in steps if step != Scale(1, 1)))
    preprocessing = Preprocessing(
        own_wh, recorded.resize, augmentation, _MIN_SIDE_PX, max_aspect=20 if is_v7 else 100
    )
    assert trainer.command
    words = f"python {_OTHER_SCRIPTS.get(module, 'train.py')} {_FLAGS}"
    command = replace(trainer.command, words=words, hyp=run.path)
    return Description(
        path=path,
        trainer=replace(trainer, command=command),
        detector=Detector(anchors, Ratio(loss["anchor_t"]), preprocessing),
        loss_settings=dict(loss),
        problems=_anchors_override(hyp),
        assumptions=assumed,
        follow=_with_advice,
    )


def _with_advice(found: Description) -> Description:
    return found.advising(*_advice(found.path, found.detector.preprocessing))


def _advice(path: Path, preprocessing: Preprocessing) -> Iterator[str]:
    w, h = preprocessing.input_size
    if preprocessing.resize == "stretch":
        yield f"Stretch the images to {w}x{h} before training: the trainer keeps their aspect."
    elif preprocessing.resize == "none":
        yield f"Cut the images into tiles of {w}x{h} before training: the trainer resizes them."
    elif w != h:
        yield f"Pad the images to {w}x{h} before training: the trainer's input is square."
    folder = path.absolute().parent
    if folder.name == "training" and folder.with_name("deploy").is_dir():
        yield (
            "The model's YAML in cfg/deploy has its own copy of the anchors. Give it the same ones "
            "before you reparameterise the model."
        )


def _anchors_override(hyp: Node | None) -> tuple[Problem, ...]:
    count = hyp and hyp.get("anchors")
    if not (count and count.value):
        return ()
    message = (
        "anchors: in the hyp file makes the trainer drop the model's anchors; delete this line"
    )
    return (count.problem("hyp_overrides_anchors", message),)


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


def read_hyp(options: ReadOptions, assumed: Assumptions) -> Hyp:
    if options.hyp is None:
        return Hyp()
    tree = parse_yaml(ConfigText.read(options.hyp))
    # YOLOv7 lists two sizes, for training and for testing.
    size = tree.get("imgsz") or tree.get("img_size")
    side = (size.get(0) or size).whole() if size else None
    if size and side and side > MAX_SIDE_PX:
        raise size.unexpected(f"{MAX_SIDE_PX:,} or less")
    inner = tree.child("hyp")
    values, path = _of_run(inner, assumed) if inner else (tree, options.hyp)
    if values and (
        values.value.keys().isdisjoint({*V5_HYP, "scale", "lr0", "anchors"})
        or values.get("backbone")
    ):
        raise values.error("not a hyp file; expected keys such as anchor_t and scale")
    return Hyp(values, path, side, tree.at("multi_scale") is True)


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


_COMMENT = re.compile(
    r"# anchors for --img (\d{1,6})(?: \(input (\d{1,6})x(\d{1,6})\))?(?:, resize (stretch|none))?"
)
_P6_LEVELS = 4


def default_side(coarsest_stride: int) -> int:
    """The P6 models are made for 1280 px."""
    return 1280 if coarsest_stride == 64 else 640


def usual_side(strides: Sequence[int], anchors: Node) -> int:
    """The size that the file's anchors were most likely made for, if no comment says."""
    is_p6_model = isinstance(anchors.value, list) and len(strides) >= _P6_LEVELS
    return default_side(max(strides)) if is_p6_model else 640


def size_comment(input_wh: tuple[int, int], resize: Resize) -> str:
    """`--img` takes the longer side, so a size that is not square is also written out."""
    w, h = input_wh
    shape = "" if w == h else f" (input {w}x{h})"
    mode = "" if resize == "letterbox" else f", resize {resize}"
    return f"# anchors for --img {max(w, h)}{shape}{mode}"


def recorded_input(source: ConfigText, stride: int) -> RecordedInput:
    """The size is rounded up to whole cells of `stride`."""
    match = _COMMENT.search(source.text)
    if not match:
        return NOTHING_RECORDED
    img = int(match[1])
    w, h = int(match[2] or img), int(match[3] or img)
    # A user who edits only the flag means a square of that size.
    w, h = (w, h) if max(w, h) == img else (img, img)
    size = whole_cells(w, stride), whole_cells(h, stride)
    return RecordedInput(size, cast(Resize, match[4] or "letterbox"))


def record_size(anchors: Node, input_wh: tuple[int, int], resize: Resize) -> list[Splice]:
    """Updates the comment, or adds it on a line of its own above the list of anchors."""
    source, comment = anchors.source, size_comment(input_wh, resize)
    if updates := [Splice(*match.span(), comment) for match in _COMMENT.finditer(source.text)]:
        return updates
    start = anchors.start - source.column(anchors.start)
    line = source.text[start : anchors.start]
    indent = line[: len(line) - len(line.lstrip(" "))]
    return [Splice(start, start, indent + comment + source.newline)]
