"""Ultralytics' anchor-free models: from a YAML, a checkpoint, a run's args.yaml or a stock name.

Since version 8.4, the YAML's `reg_max` goes to the head, and the loss takes it from there.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    ConfigFile,
    Description,
    Origin,
    ReadOptions,
    UnsavedFile,
    assumed_size,
)
from anchorkit.configs.syntax.text import ConfigText, Splice
from anchorkit.configs.syntax.tree import Node, rewrite
from anchorkit.configs.syntax.yaml_tree import flow_text, parse_yaml
from anchorkit.configs.trainer import Command, SizeFlags, Trainer
from anchorkit.configs.trainers.model_yaml import Input, YamlLayers, recorded_input, written
from anchorkit.configs.trainers.model_yaml.layers import LayerGraph, parse_layers, scale_in_name
from anchorkit.configs.trainers.model_yaml.stock import STOCK_NAME, model_text, unscaled_file
from anchorkit.configs.trainers.model_yaml.strides import find_levels
from anchorkit.detector import Detector, Points, Preprocessing, TaskAligned
from anchorkit.detector.assigners.region import REG_MAX
from anchorkit.detector.augmentation import Augmentation, Scale
from anchorkit.detector.detector import Limit
from anchorkit.errors import ConfigError, argument
from anchorkit.models import Model

_COMMAND = Command(
    "yolo train model={config} data={data} imgsz={size}",
    fine_tuning="pretrained={weights}",
    from_scratch="pretrained=False",
    without_config="yolo train model={weights} data={data} imgsz={size}",
    data_suffixes=(".yaml", ".yml"),
    stock_weights=(
        (r"yolo(v8|11|26)[nsmlx](-seg|-pose|-obb|-world(v2)?)?|yolov9[ce]-seg", r"\g<0>.pt"),
        # Of these, only weights that detect are published.
        (r"yolo(v9|v10|12)[ntsmblcxe]", r"\g<0>.pt"),
        (r"(yolov5[nsmlx]6?|yolov3(?:-spp|-tiny)?)u?", r"\1u.pt"),
        # A name without a letter gives the first scale.
        (r"(yolo(?:v8|11|26))(-seg|-pose|-obb)?", r"\1n\2.pt"),
        ("yolo12", "yolo12n.pt"),
    ),
    other_weights="WEIGHTS.pt",
)
ULTRALYTICS = Trainer(
    "Ultralytics",
    takes_hyp=True,
    takes_classes_from_data=True,
    aspect_setting="ar_thr of box_candidates() in ultralytics/data/augment.py",
    reach_setting="reg_max in the model's YAML",
    size_flags=SizeFlags(
        "imgsz={size}", "yolo export model=BEST.pt format=onnx imgsz={height},{width}", "rect=True"
    ),
    command=_COMMAND,
)

_STOCK_HEAD = re.compile(r"(v10|World|YOLOE)?(Detect|Segment|Pose|OBB)(26)?")
_NO_GRID = re.compile(r"DETR|Decoder|Semantic|Depth")
_CLASSIFIER = "this model is a classifier: it predicts no boxes. Name a detector"
# Ultralytics picks its kind of model by these words, and reads yolov8n6.yaml from yolov8-p6.yaml.
_KIND_IN_NAME = re.compile(r"-world|yoloe")
_BUILT_NAME = re.compile(r"(?!yolov[58][nsmlx]6\.\w+$).*\.(?i:ya?ml)")
_SETTINGS = ("imgsz", "scale", "multi_scale", "max_det")
_USUAL_SCALE = Scale(0.5, 1.5)
_MIN_SIDE_PX = 2.0
_MAX_ASPECT = 100
_MAX_DET = 300


class _BareName(Origin):
    """A stock model whose layers are not known."""

    why_no_file = (
        "the layers of this stock model are not known. Download its checkpoint, or copy its YAML "
        "from cfg/models in Ultralytics' package, and name that file"
    )


def read_graph(graph: LayerGraph, options: ReadOptions, saved: Node | None = None) -> Description:
    """From a model YAML whose head takes no anchors. `saved` holds the settings of its training."""
    source, head, scale = graph.model.source, graph.detect.module, graph.scale
    _require_grid(graph)
    solution = find_levels(graph, options.model_strides)
    points = Points(tuple(sorted(solution.of_levels)), _reg_max(graph))
    own = recorded_input(graph, points.strides[-1])
    found = _describe(source.path, head, points, options, saved, own)
    assumed = list(solution.assumptions)
    if scale.is_guessed:
        ignored = " Ultralytics ignores scale: in a file." * bool(graph.model.get("scale"))
        assumed.append(
            f"The scale is {scale.letter}, the first in scales:, as the file name has none."
            + ignored
        )
    return replace(
        found,
        classes=graph.classes().whole(),
        assumptions=[*assumed, *found.assumptions],
        origin=ConfigFile(source, renamed=partial(_at_scale, graph)),
        layers=YamlLayers(graph, solution) if solution.of_layers else None,
    )


def write_graph(graph: LayerGraph, config: Config) -> ConfigText:
    """The file with the `reg_max`, classes and input of `config`. It has its levels already."""
    model, reg_max, splices = graph.model, config.detector.anchors.reg_max, []
    if reg_max != _reg_max(graph):
        stated = model.child("reg_max")
        line = f"reg_max: {reg_max}  # read by Ultralytics 8.4 and later{model.source.newline}"
        splices = (
            [*rewrite(stated, reg_max)] if stated else [Splice(model.start, model.start, line)]
        )
    return written(graph, splices, config, recorded_input(graph, config.strides[-1]) or Input())


def read_trained(model: Model, options: ReadOptions) -> Description:
    """The levels and `reg_max` of a checkpoint can be changed in a copy of the YAML in it."""
    run = parse_yaml(ConfigText(model.path, json.dumps(model.train_args)))
    points = Points(tuple(sorted(model.strides)), model.require_head().reg_max or 1)
    # A model whose layers cannot be read is still of use.
    with suppress(ConfigError):
        graph = parse_layers(_saved_yaml(model, points.reg_max))
        found = read_graph(graph, replace(options, model_strides=points.strides), run)
        if found.layers and found.detector.anchors == points:
            return replace(found, origin=UnsavedFile(**vars(found.origin)))
    return _describe(model.path, model.layer or "Detect", points, options, run)


def read_bare_name(path: Path, options: ReadOptions) -> Description | None:
    """For a stock name whose layers are not known, such as yolov9t.pt."""
    if not (name := STOCK_NAME.fullmatch(str(path))):
        return None
    if name["task"] == "-cls":
        raise ConfigError(f"{path}: {_CLASSIFIER}")
    known = {None: (8, 16, 32), "-p2": (4, 8, 16, 32), "-tinyu": (16, 32)}
    strides = known.get(name["levels"], (8, 16, 32, 64))
    is_26 = name["family"] == "26"
    head = {"-obb": "OBB", "-pose": "Pose" + "26" * is_26}.get(name["task"], "Detect")
    head = "v10Detect" if name["family"] == "v10" else head
    found = _describe(path, head, Points(strides, 1 if is_26 else REG_MAX), options)
    note = f"Its strides are {list(strides)}. The cost of its layers is not known."
    return replace(found, origin=_BareName(), assumptions=[note, *found.assumptions])


def stock_model_of_run(source: ConfigText) -> Path | None:
    """The stock model that a run's args.yaml names, if `source` is such a file and it names one."""
    if not re.search(r"^task *:", source.text, re.M):
        return None
    named = str(parse_yaml(source).at("model"))
    named += ".pt" * (not Path(named).suffix)
    # Weights keep their name in any folder. A YAML in a folder, or at hand, is the user's own.
    if named.endswith(".pt"):
        named = PureWindowsPath(named).name
    elif os.path.lexists(named) or unscaled_file(Path(named)):
        return None
    # Ultralytics runs its own anchor-free YOLOv3 and YOLOv5 under these names too.
    named = re.sub(r"^(yolov5[nsmlx]6?|yolov3(?:-spp|-tiny)?)\.", r"\1u.", named)
    return Path(named) if STOCK_NAME.fullmatch(named) else None


def _saved_yaml(model: Model, reg_max: int) -> ConfigText:
    """A checkpoint's name says nothing of its scale, so only the scale that it had is kept."""
    saved = parse_yaml(ConfigText(model.path, model.yaml))
    keys, scales = saved.plain() | {"nc": model.classes}, saved.get("scales")
    if scales and scales.entries():
        letter = str(saved.at("scale") or scales.entries()[0][0])
        keys["scales"] = {letter: scales.need(letter).plain()}
    if reg_max != keys.get("reg_max", REG_MAX):
        keys["reg_max"] = reg_max
    kept = {key: value for key, value in keys.items() if key not in ("scale", "yaml_file")}
    return ConfigText(model.path, model_text(kept))


def _require_grid(graph: LayerGraph) -> None:
    row, head = graph.detect.row, graph.detect.module
    if head == "Classify":
        raise row.error(_CLASSIFIER)
    if _NO_GRID.search(head):
        raise row.error(
            f"this model is anchor-free, and {head} does not predict a box from each cell"
        )
    if not isinstance(row.at(0), list):
        raise row.error(f"{head} reads no list of levels, so this is no detector")


def _reg_max(graph: LayerGraph) -> int:
    """The parser does not pass it on to v10Detect."""
    stated = graph.detect.module != "v10Detect" and graph.model.get("reg_max")
    return stated.whole() if stated else REG_MAX


def _at_scale(original: LayerGraph, copy: ConfigText) -> ConfigText:
    """Ultralytics takes the scale from the file's name, so a copy may have to hold only its own."""
    graph, letter = parse_layers(copy), scale_in_name(copy.path)
    scale, scales = original.scale, graph.model.get("scales")
    kinds, name = _KIND_IN_NAME.findall(original.model.source.path.stem), copy.path.name
    if kinds != _KIND_IN_NAME.findall(name) or not _BUILT_NAME.fullmatch(name):
        raise ConfigError(
            f"{copy.path}: Ultralytics would not build this model under that name; choose one such "
            f"as {'-'.join(['tuned', *kinds]).replace('--', '-')}.yaml"
        )
    # Even without scales:, the letters m, l and x change these blocks.
    is_changed = letter != scale.letter and {letter, scale.letter} & {"m", "l", "x"}
    if not scales and is_changed and any(x.module in ("C3k2", "A2C2f") for x in graph.layers):
        raise ConfigError(
            f"{copy.path}: Ultralytics would build other blocks under this name; choose one with "
            f"the same scale letter as {original.model.source.path.name}, or none if that has none"
        )
    # If no scale was named, the user can choose one by the copy's name.
    if not (scales and scale.letter) or (letter and scale.is_guessed and scales.get(letter)):
        return copy
    if letter not in (None, scale.letter):
        raise ConfigError(
            f"{copy.path}: Ultralytics would take the scale {letter} from this name, but the "
            f"model's is {scale.letter}; choose another name"
        )
    if graph.scale.letter == scale.letter:
        return copy
    own = flow_text({scale.letter: scales.at(scale.letter)})
    if scales.style == "flow":
        return copy.spliced([Splice(scales.start, scales.end, own)])
    return copy.spliced([Splice(scales.start, copy.line_end(scales.end), own[1:-1])])


def _describe(
    path: Path,
    head: str,
    points: Points,
    options: ReadOptions,
    saved: Node | None = None,
    own: Input | None = None,
) -> Description:
    """A model without its classes. The hyp file's settings come before those that are `saved`."""
    runs = [run for run in (saved, options.hyp and _read_run(options.hyp)) if run]
    settings = {key: node for run in runs for key in _SETTINGS if (node := run.get(key))}
    size = settings.get("imgsz")
    longest = max(size.items(), key=Node.whole) if size and size.get(0) else size
    own = (own or Input()).of_run(longest, points.strides[-1])
    assumed = list(head_assumptions(head, points.reg_max))
    if "scale" not in settings:
        assumed.append("The scale augmentation is the default, 0.5; pass a run's args.yaml if not.")
    scale, multi_scale = settings.get("scale"), settings.get("multi_scale")
    scalings = {"scale": Scale(*scale.factor_range()) if scale else _USUAL_SCALE}
    if multi_scale and multi_scale.value:
        # Before 8.4 this was a switch.
        is_switch = multi_scale.value is True
        scalings["multi_scale"] = _USUAL_SCALE if is_switch else Scale(*multi_scale.factor_range())
    steps = tuple(step for step in scalings.values() if step != Scale(1, 1))
    preprocessing = Preprocessing(
        own.size_wh, own.resize, Augmentation(steps), _MIN_SIDE_PX, max_aspect=_MAX_ASPECT
    )
    limit = Limit(
        settings["max_det"].whole() if "max_det" in settings else _MAX_DET,
        f"max_det of predict, val and export (and state it in the file for {argument('hyp')})",
    )
    # The command keeps the run's augmentation.
    flags = [f"{key}={flow_text(settings[key].plain())}" for key in scalings if key in settings]
    flags = [flag.replace("=true", "=0.5") for flag in flags]
    takes_reg_max = _STOCK_HEAD.fullmatch(head) and head != "v10Detect"
    trainer = replace(
        ULTRALYTICS,
        command=replace(_COMMAND, flags=tuple(flag for flag in flags if flag != "scale=0.5")),
        reach_setting=ULTRALYTICS.reach_setting if takes_reg_max else None,
        needs_outlines=bool(re.search("Segment|Pose|OBB", head)),
    )
    return Description(
        path=path,
        trainer=trainer,
        detector=Detector(points, TaskAligned(widens=True), preprocessing, max_detections=limit),
        head_options={"flavour": "v8"},
        assumptions=[*assumed, assumed_size(own.size_wh, own.because)],
    )


def head_assumptions(head: str, reg_max: int) -> Iterator[str]:
    """What is assumed about the way in which Ultralytics trains this head."""
    yield (
        "The assigner is that of Ultralytics 8.4. Earlier versions do not train a box that holds "
        "no cell centre."
    )
    if not _STOCK_HEAD.fullmatch(head):
        yield f"{head} is trained like Detect, with reg_max {reg_max}."
    if "OBB" in head:
        yield "Each rotated box counts as the upright box around it."
    if head == "Pose26":
        yield (
            "The candidates of all levels count, though YOLO26-pose trains a box only on levels "
            "where it spans 2 to 12 strides, or else on the finest or the coarsest."
        )


def _read_run(path: Path) -> Node:
    tree = parse_yaml(ConfigText.read(path))
    if tree.get("backbone") or tree.value.keys().isdisjoint({*_SETTINGS, "lr0"}):
        raise tree.error("not the settings of a run; expected keys such as imgsz and scale")
    return tree
