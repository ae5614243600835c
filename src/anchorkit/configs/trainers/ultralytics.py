"""Ultralytics' anchor-free models as a `Config`: from a YAML, a checkpoint or a stock name."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
    assumed_size,
    whole_cells,
)
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.syntax.yaml_tree import parse_yaml
from anchorkit.configs.trainer import Command, SizeFlags, Trainer
from anchorkit.configs.trainers.model_yaml import YamlLayers
from anchorkit.configs.trainers.model_yaml.layers import LayerGraph, parse_layers
from anchorkit.configs.trainers.model_yaml.modules import Dialect, decoupled_head
from anchorkit.configs.trainers.model_yaml.strides import find_levels
from anchorkit.detector import Assigner, Detector, Points, Preprocessing, TaskAligned
from anchorkit.detector.assigners.region import FIRST_SIM_OTA, REG_MAX
from anchorkit.detector.augmentation import Augmentation, Scale, Step
from anchorkit.errors import ConfigError
from anchorkit.geometry.placement import MAX_SIDE_PX
from anchorkit.models import Model

_COMMAND = Command(
    "yolo train model={config} data={data} imgsz={size}",
    fine_tuning="pretrained={weights}",
    from_scratch="pretrained=False",
    data_suffixes=(".yaml", ".yml"),
    stock_weights=((r"yolo(v8|v9|v10|11|12|26)[ntsmblcxe](-seg|-pose|-obb)?", r"\g<0>.pt"),),
    other_weights="WEIGHTS.pt",
)
ULTRALYTICS = Trainer(
    "Ultralytics",
    takes_hyp=True,
    takes_classes_from_data=True,
    aspect_setting="ar_thr of box_candidates() in ultralytics/data/augment.py",
    size_flags=SizeFlags("imgsz={size}", "imgsz={height},{width}", "rect=True"),
    command=_COMMAND,
)
# A checkpoint is both the model and its weights.
_FROM_WEIGHTS = replace(ULTRALYTICS, command=replace(_COMMAND, fine_tuning=""))
_FORK = replace(
    ULTRALYTICS,
    name="Anchor-free YOLOv5",
    aspect_setting="ar_thr of box_candidates() in utils/augmentations.py",
    size_flags=SizeFlags("--img {size}", "--imgsz {height} {width}"),
    command=None,
)
_DIALECT = Dialect(("Detect",), decoupled_head)

_STOCK_HEAD = re.compile(r"(v10|World|YOLOE)?(Detect|Segment|Pose|OBB)(26)?")
_NO_GRID = re.compile(r"DETR|Decoder|Classify|Semantic|Depth")
_STOCK_NAME = re.compile(
    r"yolo(v5[nsmlx]6?u|v9[tsmce]|v10[nsmblx]|(v8|11|12|26)[nsmlx]?)"
    r"(-seg|-pose|-obb)?(-p[26])?\.(yaml|pt)"
)
_MIN_SIDE_PX = 2.0
_MAX_ASPECT = 100


def read_graph(graph: LayerGraph, options: ReadOptions) -> Description:
    """From a model YAML whose head is anchor-free."""
    source, head = graph.model.source, graph.detect.module
    if _NO_GRID.search(head):
        raise graph.detect.row.error(
            f"this model is anchor-free, and {head} does not predict a box from each cell"
        )
    if not isinstance(graph.detect.row.at(0), list):
        raise graph.detect.row.error(f"{head} reads no list of levels, so this is no detector")
    levels = find_levels(graph, options.model_strides)
    assumed: Assumptions = list(levels.assumptions)
    layers = YamlLayers(graph, levels, _DIALECT) if levels.of_layers else None
    if layers and graph.scale.is_guessed:
        assumed.append(
            f"The scale is {graph.scale.letter}, the first in scales:, as the file name has none."
        )
    reg_max = stated.whole() if (stated := graph.model.get("reg_max")) else REG_MAX
    is_yolox = re.search("yolox|detect_?x$", head, re.IGNORECASE)
    # Ultralytics' own files have no such key, but YOLOv5's parser needs one.
    if is_yolox or (graph.model.get("anchors") and not graph.model.get("scales")):
        trainer, rule = _FORK, FIRST_SIM_OTA if is_yolox else TaskAligned()
        assumed.append(f"{head} is trained like {'YOLOX 0.3.0' if is_yolox else 'YOLOv9'}.")
    else:
        trainer, rule = ULTRALYTICS, _rule(head, reg_max, assumed)
    points = Points(tuple(sorted(levels.of_levels)), 1 if is_yolox else reg_max)
    config = _config(source.path, trainer, points, rule, options, assumed)
    return replace(config, classes=graph.classes().whole(), layers=layers)


def read_trained(saved: Model, options: ReadOptions) -> Description:
    reg_max = saved.require_head().reg_max or 1
    assumed: Assumptions = []
    rule = _rule(saved.layer or "Detect", reg_max, assumed)
    run = parse_yaml(ConfigText(saved.path, json.dumps(saved.train_args)))
    config = _config(
        saved.path, _FROM_WEIGHTS, Points(saved.strides, reg_max), rule, options, assumed, run
    )
    config = replace(config, classes=saved.classes)
    # The layers give only the cost, so a model whose layers cannot be read is still of use.
    with suppress(ConfigError):
        graph = parse_layers(parse_yaml(ConfigText(saved.path, saved.yaml)))
        layers = YamlLayers(graph, find_levels(graph), _DIALECT)
        if layers.strides == saved.strides:
            return replace(config, layers=layers)
    return config


def scaled_source(path: Path) -> ConfigText | None:
    """As in Ultralytics, a missing yolov8s.yaml means the yolov8.yaml beside it, at scale s."""
    unscaled = path.parent / re.sub(r"(\d)[nsmlx](.*\.ya?ml)$", r"\1\2", path.name)
    return replace(ConfigText.read(unscaled), path=path) if os.path.isfile(unscaled) else None


def read_stock_name(path: Path, options: ReadOptions) -> Description | None:
    """For a name such as yolo11s.yaml, which Ultralytics finds or downloads itself."""
    name = str(path)
    if not _STOCK_NAME.fullmatch(name):
        return None
    strides = (4,) * ("-p2" in name) + (8, 16, 32) + (64,) * ("-p6" in name or "6u" in name)
    assumed: Assumptions = []
    assumed.append(
        f"There is no file {name}, so this is Ultralytics' stock model of that name, with the "
        f"strides {list(strides)}. The cost of its layers is not known."
    )
    reg_max = 1 if "26" in name else REG_MAX
    rule = _rule("OBB" if "-obb" in name else "Detect", reg_max, assumed)
    trainer = _FROM_WEIGHTS if path.suffix == ".pt" else ULTRALYTICS
    return _config(path, trainer, Points(strides, reg_max), rule, options, assumed)


def _rule(head: str, reg_max: int, assumed: Assumptions) -> TaskAligned:
    assumed.append(
        "The assigner is that of Ultralytics 8.4. Earlier versions do not train a box that holds "
        "no cell centre."
    )
    if not _STOCK_HEAD.fullmatch(head):
        assumed.append(f"{head} is trained like Detect, with reg_max {reg_max}.")
    if "OBB" in head:
        assumed.append("Each rotated box counts as the upright box around it.")
    return TaskAligned(widens=True)


def _config(
    path: Path,
    trainer: Trainer,
    points: Points,
    rule: Assigner[Points],
    options: ReadOptions,
    assumed: Assumptions,
    saved_run: Node | None = None,
) -> Description:
    """A config without classes. The hyp file's settings come before those of `saved_run`."""
    runs = [run for run in (_hyp(options), saved_run) if run]
    found = {key: node for run in runs[::-1] for key in run.value if (node := run.get(key))}
    side, because = 640, "the usual size"
    if size := found.get("imgsz"):
        side = max(item.whole() for item in (size.items() if size.get(0) else [size]))
        if side > MAX_SIDE_PX:
            raise size.unexpected(f"{MAX_SIDE_PX:,} or less")
        side, because = whole_cells(side, points.strides[-1]), f"as in {size.source.path}"
    if "scale" not in found:
        assumed.append("The scale augmentation is the default, 0.5; pass a run's args.yaml if not.")
    assumed.append(assumed_size((side, side), because))
    preprocessing = Preprocessing(
        (side, side),
        "letterbox",
        Augmentation(tuple(step for step in _steps(found) if step != Scale(1, 1))),
        _MIN_SIDE_PX,
        max_aspect=_MAX_ASPECT,
    )
    detector = Detector(points, rule, preprocessing)
    return Description(path=path, trainer=trainer, detector=detector, assumptions=assumed)


def _hyp(options: ReadOptions) -> Node | None:
    if options.hyp is None:
        return None
    tree = parse_yaml(ConfigText.read(options.hyp))
    if tree.get("backbone") or tree.value.keys().isdisjoint({"imgsz", "scale", "lr0"}):
        raise tree.error("not the settings of a run; expected keys such as imgsz and scale")
    return tree


def _steps(settings: dict[str, Node]) -> Iterator[Step]:
    scale, multi_scale = settings.get("scale"), settings.get("multi_scale")
    yield Scale(*scale.factor_range()) if scale else Scale(0.5, 1.5)
    if multi_scale and multi_scale.value:
        # Before 8.4 this was a switch.
        yield Scale(0.5, 1.5) if multi_scale.value is True else Scale(*multi_scale.factor_range())
