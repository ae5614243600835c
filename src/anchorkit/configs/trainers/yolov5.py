"""YOLOv5 and YOLOv7: the anchors in the model YAML, and what the flags and the hyp file add.

The YAML has no key for the input size, so a comment above the anchors records it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    OTA_ASSUMPTION,
    Assumptions,
    ConfigFile,
    Description,
    ReadOptions,
    UnsavedFile,
    assumed_size,
)
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import MAX_ANCHORS, Node, literal, rewrite
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainer import Command, SizeFlags, Trainer
from anchorkit.configs.trainers import ultralytics
from anchorkit.configs.trainers.model_yaml import Input, YamlLayers, recorded_input, written
from anchorkit.configs.trainers.model_yaml.layers import LayerGraph, parse_layers
from anchorkit.configs.trainers.model_yaml.stock import stock_source, unscaled_file
from anchorkit.configs.trainers.model_yaml.strides import find_levels
from anchorkit.detector import AnchorList, Detector, Points, Preprocessing, TaskAligned
from anchorkit.detector.anchors import Level, in_order_of
from anchorkit.detector.assigners import Ratio
from anchorkit.detector.assigners.region import FIRST_SIM_OTA
from anchorkit.detector.assigners.shape import V5_HYP
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.detector.detector import Limit
from anchorkit.errors import ConfigError, argument
from anchorkit.models import Model

_V5_COMMAND = Command(
    "python train.py --cfg {config} --data {data} --img {size}",
    without_config="python train.py --data {data} --img {size} --weights {weights}",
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
    size_flags=SizeFlags(
        "--img {size}", "python export.py --weights BEST.pt --include onnx --imgsz {height} {width}"
    ),
    command=_V5_COMMAND,
)
YOLOV7 = replace(
    YOLOV5,
    name="YOLOv7",
    exported_as="yolov7",
    order_check="end_anchors",
    label_loader="yolov7",
    aspect_setting="ar_thr of box_candidates() in utils/datasets.py",
    size_flags=SizeFlags(
        "--img {size}", "python export.py --weights BEST.pt --grid --img-size {height} {width}"
    ),
    command=replace(_V5_COMMAND, stock_weights=_V7_WEIGHTS),
)

_FORK = replace(
    YOLOV5,
    name="Anchor-free YOLOv5",
    refit_recall=None,
    order_check=None,
    is_tunable=False,
    command=None,
)

_V7_MODULES = {"IDetect", "IAuxDetect", "IBin", "IKeypoint", "MP", "SPPCSPC", "ReOrg", "DownC"}
_V7_HYP = V5_HYP | {"obj": 0.7, "cls": 0.3}
_HYP_KEYS = {*V5_HYP, "scale", "lr0", "anchors", "max_det"}
_PREPARATION = {
    "stretch": "Stretch the images to {} before training: the trainer keeps their aspect.",
    "none": "Cut the images into tiles of {} before training: the trainer resizes them.",
    "letterbox": "Pad the images to {} before training: the trainer's input is square.",
}
_OVERRIDDEN = (
    "anchors: in the hyp file makes the trainer drop the model's anchors; delete this line"
)
_UNKNOWN_FILE = Path("HYP.yaml")
_MIN_SIDE_PX = 2.0
# The first placeholder is 0 wide, which no ratio or logarithm can take.
_NEARLY_ZERO_PX = 1e-3
_P6_LEVELS = 4
_MAX_DET = 300


def read(source: ConfigText, options: ReadOptions) -> Description:
    graph = parse_layers(source)
    if (rows := graph.anchors) is None:
        return _read_anchor_free(graph, options)
    solution = find_levels(graph, options.model_strides)
    strides, head, is_count = solution.of_levels, graph.detect.module, type(rows.value) is int
    assumed: Assumptions = list(solution.assumptions)
    listed = _placeholders(rows, strides, assumed) if is_count else _levels(rows, strides)
    trainer = YOLOV7 if any(layer.module in _V7_MODULES for layer in graph.layers) else YOLOV5
    own = _own_input(graph, strides)
    found = training_config(source.path, trainer, _finest_first(listed), options, head, own)
    # The hyp file can show that the trainer is YOLOv7, whose check of the order differs.
    trainer = found.trainer
    anchors = replace(_finest_first(trainer.as_trained(listed)), are_placeholders=is_count)
    problems = list(found.problems)
    if len(set(strides)) < len(strides):
        message = (
            f"{head} reads layers {list(graph.detect.sources[: len(strides)])}, whose strides are "
            f"{strides}; if you added or removed a layer, correct these numbers"
        )
        problems.append(graph.detect.row.problem("repeated_stride", message))
    if not is_count and trainer.would_reverse(listed):
        message = f"the rows are out of order for their strides, so {trainer.name} reverses them"
        problems.append(rows.problem("anchor_order", message))
    return replace(
        found,
        detector=found.detector.with_anchors(anchors),
        classes=graph.classes().whole(),
        head_options={"flavour": "v5"} if graph.has_plain_head else None,
        problems=problems,
        assumptions=[*assumed, *found.assumptions],
        layers=YamlLayers(graph, solution) if solution.of_layers else None,
        anchors_at=graph.anchor_rows,
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    """The channels follow from the anchors by themselves."""
    graph = parse_layers(source)
    if (node := graph.anchors) is None:
        return ultralytics.write_graph(graph, config)
    strides = find_levels(graph, config.options.model_strides and config.strides).of_levels
    rows = [level.anchors.ravel().tolist() for level in in_order_of(config.levels, strides)]
    if graph.anchor_rows or node is not graph.model.get("anchors"):
        splices = list(rewrite(node, rows))
    else:
        count = Splice(len(source.text[: node.start].rstrip(" \t")), node.end, "")
        splices = [count, source.lines_after(node.end, (f"  - {literal(row)}" for row in rows))]
    return written(graph, splices, config, _own_input(graph, strides))


def read_name(path: Path, options: ReadOptions) -> Description | None:
    """For a path with no file, if it is a name that the trainer would know what to do with."""
    found: Description | None
    if source := stock_source(path):
        found = read(source, options)
        found = replace(found, origin=UnsavedFile(**vars(found.origin.file or ConfigFile(source))))
    elif not (found := ultralytics.read_bare_name(path, options)):
        return None
    beside = unscaled_file(path)
    what = f"{beside} at that scale" if beside else "the stock model of that name"
    note = f"There is no file {path}, so this is {what}."
    return replace(found, assumptions=[note, *found.assumptions])


def saved_layers(model: Model) -> YamlLayers | None:
    """From the YAML in a checkpoint. None if it has none, or one that does not fit the model."""
    with suppress(ConfigError):
        graph = parse_layers(ConfigText(model.path, model.yaml))
        solution = find_levels(graph, tuple(sorted(model.strides)))
        return YamlLayers(graph, solution) if solution.of_layers else None
    return None


def training_config(
    path: Path,
    trainer: Trainer,
    anchors: AnchorList,
    options: ReadOptions,
    head: str = "Detect",
    own: Input | None = None,
    multi_scale: bool = False,
) -> Description:
    """A model with these anchors as it is trained, without its classes.

    `head` names the detection layer. `own` is the input that the model's file gives.
    """
    assumed: Assumptions = []
    # The file that is given as the hyp file can be the opt.yaml of a run.
    run = parse_yaml(ConfigText.read(options.hyp) if options.hyp else ConfigText(path, ""))
    hyp, hyp_path = _hyp_of(run, assumed) if options.hyp else (None, None)
    is_v7 = trainer is YOLOV7 or bool(hyp and hyp.get("loss_ota"))
    trainer, loss, scale = (YOLOV7, _V7_HYP, 0.9) if is_v7 else (YOLOV5, V5_HYP, 0.5)
    problems = []
    if hyp is None:
        assumed.append(
            f"The hyp file is the default (anchor_t 4, scale {scale}); pass yours if not."
        )
    else:
        if missing := [key for key in ("anchor_t", "scale") if not hyp.get(key)]:
            assumed.append(f"The hyp file has no {' or '.join(missing)}; the default is used.")
        loss = {key: hyp.number_at(key, loss[key], 1 if key == "anchor_t" else 0) for key in loss}
        scale = hyp.number_at("scale", scale)
        if hyp.at("anchors"):
            problems.append(hyp.need("anchors").problem("hyp_overrides_anchors", _OVERRIDDEN))
    if is_v7 and (hyp is None or hyp.number_at("loss_ota", 1) == 1):
        assumed.append(OTA_ASSUMPTION)
    # YOLOv7 lists two sizes, for training and for testing.
    size, stride = run.get("imgsz") or run.get("img_size"), anchors.strides[-1]
    own = (own or _usual_input(stride)).of_run(size and (size.get(0) or size), stride)
    multi_scale |= run.at("multi_scale") is True
    steps = [Scale(1 - scale, (1.1 if is_v7 else 1) + scale), *[Scale(0.5, 1.5)] * multi_scale]
    augmentation = Augmentation(tuple(step for step in steps if step != Scale(1, 1)))
    preprocessing = Preprocessing(
        own.size_wh, own.resize, augmentation, _MIN_SIDE_PX, max_aspect=20 if is_v7 else 100
    )
    assert trainer.command
    script = _OTHER_SCRIPTS.get(head, "train.py")
    command = replace(
        trainer.command,
        words=trainer.command.words.replace("train.py", script),
        without_config=trainer.command.without_config.replace("train.py", script),
        hyp=hyp_path,
        flags=("--multi-scale",) * multi_scale,
    )
    # The trainers have no file for this limit, so the user can state it in the hyp file.
    stated = hyp and hyp.get("max_det")
    setting = (
        "max_det in non_max_suppression() of utils/general.py" if is_v7 else "--max-det of val.py"
    )
    limit = Limit(
        stated.whole() if stated else _MAX_DET,
        f"{setting} (and state it as max_det: in the file for {argument('hyp')})",
    )
    return Description(
        path=path,
        trainer=replace(trainer, command=command),
        detector=Detector(anchors, Ratio(loss["anchor_t"]), preprocessing, max_detections=limit),
        loss_settings=dict(loss),
        problems=problems,
        assumptions=[*assumed, assumed_size(own.size_wh, own.because)],
        follow=_with_advice,
    )


def _read_anchor_free(graph: LayerGraph, options: ReadOptions) -> Description:
    """The model is Ultralytics' or, such as YOLOv9, that of a fork with an older assigner."""
    found, head = ultralytics.read_graph(graph, options), graph.detect.module
    detector = found.detector
    if re.search("yolox|detect_?x$", head, re.IGNORECASE):
        like = "YOLOX 0.3.0"
        detector = replace(detector, anchors=Points(detector.strides), assigner=FIRST_SIM_OTA)
    # Ultralytics' own files have no such key, but YOLOv5's parser needs one.
    elif graph.model.get("anchors") and not graph.model.get("scales"):
        like, detector = "YOLOv9", replace(detector, assigner=TaskAligned())
    else:
        return found
    others = set(ultralytics.head_assumptions(head, found.detector.anchors.reg_max))
    assumed = [each for each in found.assumptions if each not in others]
    assumed.append(f"{head} is trained like {like}.")
    # Its head is not Ultralytics', whatever its name, so its cost and its outputs are not known.
    found = replace(found, layers=None, head_options=None)
    return replace(found, trainer=_FORK, detector=detector, assumptions=assumed)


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


def _usual_input(coarsest_stride: int) -> Input:
    """The P6 models are made for 1280 px."""
    return Input((1280, 1280)) if coarsest_stride == 64 else Input()


def _own_input(graph: LayerGraph, strides: list[int]) -> Input:
    """What the comment says, or else the size that the anchors were most likely made for."""
    is_made_for_stride = graph.anchor_rows and len(strides) >= _P6_LEVELS
    usual = _usual_input(max(strides)) if is_made_for_stride else Input()
    return recorded_input(graph, max(strides)) or usual


def _hyp_of(run: Node, assumed: Assumptions) -> tuple[Node | None, Path]:
    """The hyperparameters, if they are found, and the file for --hyp, which takes no opt.yaml."""
    inner = run.child("hyp")
    values, path = _of_run(inner, assumed) if inner else (run, run.source.path)
    if values and (values.value.keys().isdisjoint(_HYP_KEYS) or values.get("backbone")):
        raise values.error("not a hyp file; expected keys such as anchor_t and scale")
    return values, path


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
