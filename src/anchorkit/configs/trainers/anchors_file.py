"""A file with one line of anchors, as keras-yolo3 and the many ports after it have.

All else is set in the project's code. Its train.py is parsed, and never run.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    OTA_ASSUMPTION,
    WIDE_ASSUMPTION,
    Assumptions,
    Description,
    ReadOptions,
    assumed_size,
)
from anchorkit.configs.syntax.python import evaluate_settings, parse_python
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import UNKNOWN, Node, comma_list, in_units, rewrite
from anchorkit.configs.trainer import (
    THREE_BY_THREE,
    UNUSED_ANCHOR_PX,
    Command,
    Trainer,
    limit_in_code,
    mask_problems,
)
from anchorkit.detector import (
    AnchorList,
    Augmentation,
    BestShape,
    Detector,
    Limit,
    Preprocessing,
    Ratio,
)
from anchorkit.detector.anchors import Masks
from anchorkit.detector.assigners import ShapeAssigner
from anchorkit.detector.augmentation import Aspect, Scale, one_of
from anchorkit.errors import ConfigError
from anchorkit.geometry.arrays import Floats

_USUAL_WH = (416, 416)
_CELL_PX = 32
_MIN_SIDE_PX = 1.0
_JITTER = 0.3
_SCALE, _MOSAIC_SCALE = Scale(0.25, 2), Scale(0.4, 1)
_STRIDES = (4, 8, 16, 32)
# By the number of anchors. Anchor 0 of the tiny model is in no mask.
_KERAS_MASKS: dict[int, Masks] = {9: THREE_BY_THREE, 6: ((1, 2, 3), (3, 4, 5))}
_V2_COUNT, _V2_MAX_CELLS = 5, 26
_LOSS_FILE = "nets/yolo_training.py"
_MAX_SCRIPTS = 8
_SETTINGS = re.compile("anchors?_(path|mask)", re.IGNORECASE)


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    listed, script = _listed(source), _find_script(source.home, assumed)
    n_anchors = len(listed.flat_pairs())
    masks = _script_masks(script, listed, n_anchors) if script else None
    if not masks and n_anchors == _V2_COUNT:
        return _yolov2(listed, assumed)
    if not masks and n_anchors not in _KERAS_MASKS:
        raise listed.error(
            f"{n_anchors} anchors; keras-yolo3 takes 9, or 6 for the tiny model. For another "
            "number, keep the file beside the train.py that sets anchors_mask"
        )
    if script and (masks or "anchors_mask" in script.source.text or script.code_of(_LOSS_FILE)):
        found = _port(listed, script, masks, assumed)
    else:
        found = _keras_yolo3(listed, script, assumed)
    advice = (_path_advice(source, script),)
    return replace(
        found,
        trainer=replace(found.trainer, command=Command("python train.py"), advice=advice),
        follow=partial(_with_size_advice, found.detector.input_size),
    )


def write(source: ConfigText, config: Config) -> ConfigText:
    listed, unit_px = _listed(source), _CELL_PX if config.stated.anchor_unit == "cells" else 1
    sides = in_units(config.detector.anchors.wh_px, (unit_px, unit_px), listed)
    return source.spliced(rewrite(listed, sides))


def _listed(source: ConfigText) -> Node:
    start = len(source.text) - len(source.text.lstrip())
    listed = comma_list(source, start, source.line_end(start))
    if rest := source.text[source.line_end(start) :].lstrip():
        raise ConfigError(
            f"{source.path}:{source.line(len(source.text) - len(rest))}: the trainers read only "
            "the first line; put all anchors on it, with commas between the numbers"
        )
    if listed.value[-1].value == "":
        listed.value.pop()
    for item in listed.value:
        if len(item.text.split()) > 1:
            raise item.unexpected("one number between commas")
    return listed


def _described(
    name: str,
    listed: Node,
    wh_px: Floats,
    masks: Masks,
    rule: ShapeAssigner,
    preprocessing: Preprocessing,
    assumed: Assumptions,
) -> Description:
    """What the projects share. `masks` are finest first, and the coarsest level has stride 32."""
    harmless = np.flatnonzero(wh_px.max(axis=1) <= UNUSED_ANCHOR_PX).tolist()
    is_v5 = isinstance(rule, Ratio)
    return Description(
        path=listed.source.path,
        trainer=Trainer(name, equal_counts=True, fixed_masks=masks, takes_classes_from_data=True),
        detector=Detector(AnchorList(wh_px, masks, _STRIDES[-len(masks) :]), rule, preprocessing),
        loss_settings={} if is_v5 else {"ignore_thresh": 0.5},
        problems=tuple(mask_problems(len(wh_px), masks, listed.problem, harmless=harmless)),
        head_options={"flavour": "v5" if is_v5 else "v3"},
        assumptions=assumed,
        anchors_at=listed,
        has_comments=False,
    )


def _yolov2(listed: Node, assumed: Assumptions) -> Description:
    """YAD2K keeps YOLOv2's anchors in cells, and some later projects keep them in pixels."""
    in_cells = max(listed.sides()) <= _V2_MAX_CELLS
    unit_px, unit = (_CELL_PX, f"cells of {_CELL_PX} px") if in_cells else (1, "pixels")
    assumed.append(f"Five anchors are YOLOv2's, in {unit}, and are trained as in YAD2K.")
    assumed.append(assumed_size(_USUAL_WH))
    wh_px, masks = np.array(listed.flat_pairs((unit_px, unit_px))), (tuple(range(_V2_COUNT)),)
    stretch = Preprocessing(_USUAL_WH, "stretch")
    found = _described("YOLOv2 in Keras", listed, wh_px, masks, BestShape(), stretch, assumed)
    return replace(
        found.advising("YAD2K's retrain_yolo.py ignores this file: copy it to YOLO_ANCHORS there."),
        loss_settings={},
        head_options={"flavour": "v2"},
        anchor_unit="cells" if in_cells else "pixels",
    ).detecting(limit_in_code(listed.source.home, "yad2k/models/keras_yolo.py", "max_boxes", 10))


def _keras_yolo3(listed: Node, script: Script | None, assumed: Assumptions) -> Description:
    assumed.append("The trainer is qqwweee's keras-yolo3, with its code unchanged.")
    augmentation = Augmentation((Aspect(_JITTER), _SCALE))
    loaded = limit_in_code(listed.source.home, "yolo3/utils.py", "max_boxes", 20)
    assert loaded
    preprocessing = Preprocessing(
        _input_size(script, assumed), "stretch", augmentation, _MIN_SIDE_PX, loaded.at_most
    )
    name, wh_px = "keras-yolo3 (qqwweee)", np.array(listed.flat_pairs())
    masks = _KERAS_MASKS[len(wh_px)]
    found = _described(name, listed, wh_px, masks, BestShape(), preprocessing, assumed)
    trainer = replace(found.trainer, letterboxes_to_detect=True, max_boxes_setting=loaded.setting)
    return replace(found, trainer=trainer).detecting(_keras_limit(listed, "yolo3/model.py", 20))


def _keras_limit(listed: Node, file: str, default: int | None) -> Limit | None:
    """Their NMS runs on each class alone."""
    limit = limit_in_code(listed.source.home, file, "max_boxes", default)
    return limit and limit._replace(per_class=True)


def _port(listed: Node, script: Script, masks: Masks | None, assumed: Assumptions) -> Description:
    """bubbliiiing's YOLOv3, v4, v5 and v7 in PyTorch and Keras, and their forks."""
    wh_px = np.array(listed.flat_pairs())
    if masks is None:
        masks = _KERAS_MASKS[len(wh_px)]
        usual = [list(mask) for mask in reversed(masks)]
        assumed.append(f"The masks are {usual}, as {script.source.path} does not write them out.")
    if len(masks) == len(_STRIDES):
        assumed.append("The fourth level is the finer one that people usually add, at stride 4.")
    loader, loss = script.code_of("utils/dataloader.py"), script.code_of(_LOSS_FILE)
    if "check_in_anchors_mask" in loss:
        # A box whose best anchor is in no mask gets the next best.
        wh_px[~np.isin(range(len(wh_px)), np.concatenate(masks))] = UNUSED_ANCHOR_PX
    rule, input_wh = _assigner(script, loader, loss, assumed), _input_size(script, assumed)
    # Until 2022 the loaders gave every image the aspect of the input, as keras-yolo3's does.
    stretches = bool(re.search(r"new_ar *= *w */ *h", loader)) and "iw/ih" not in loader
    if not stretches:
        assumed.append(WIDE_ASSUMPTION)
    mosaic = script.number("mosaic", 0) * script.number("mosaic_prob", 0.5)
    mosaic = min(mosaic * script.number("special_aug_ratio", 1), 1)
    scales = one_of([Augmentation((_SCALE,)), Augmentation((_MOSAIC_SCALE,))], [1 - mosaic, mosaic])
    preprocessing = Preprocessing(
        input_wh,
        "stretch" if stretches else "letterbox",
        Augmentation((Aspect(_JITTER, height_only=not stretches), *scales)),
        _MIN_SIDE_PX,
    )
    name = "YOLO port (bubbliiiing)"
    found = _described(name, listed, wh_px, masks, rule, preprocessing, assumed)
    # Only the ports in Keras have such a limit.
    return found.detecting(_keras_limit(listed, "yolo.py", None))


def _assigner(script: Script, loader: str, loss: str, assumed: Assumptions) -> ShapeAssigner:
    """train.py is the same for every version of YOLO, so the rule is taken from the other files."""
    if not loss:
        weights = script.get("model_path")
        is_ratio = bool(weights and re.search(r"yolo_?v?[57]", weights.text.lower()))
        assumed.append(
            f"Boxes are assigned as in YOLOv{5 if is_ratio else 3}, as {_LOSS_FILE} was not found."
        )
        return Ratio() if is_ratio else BestShape()
    threshold = re.search(r"self\.threshold *= *([1-9]\d?(?:\.\d+)?)\s", f"{loader}\n{loss}\n")
    if not threshold:
        return BestShape()
    assumed.append(
        OTA_ASSUMPTION
        if "dynamic_k" in loss
        else "A box that matches no anchor counts as not trained. The trainer gives it the closest "
        "anchor, but cannot predict a box over 4 times that anchor."
    )
    return Ratio(float(threshold[1]))


def _script_masks(script: Script, listed: Node, n_anchors: int) -> Masks | None:
    """A script for several models sets masks for each. Those for `n_anchors` are chosen."""
    values = script.values("anchors_mask")
    fitting = [node for node in values if max(map(max, _masks(node))) == n_anchors - 1]
    node = script.last_of("anchors_mask", fitting or values)
    if node and (highest := max(map(max, _masks(node)))) >= n_anchors:
        raise listed.error(
            f"{n_anchors} anchors, but anchors_mask ({node.place}) needs {highest + 1}"
        )
    return _masks(node) if node else None


def _masks(node: Node) -> Masks:
    rows = node.items("a list of anchor indices for each level")
    if len(rows) > len(_STRIDES):
        raise node.unexpected(f"at most {len(_STRIDES)} levels")
    masks = [tuple(item.whole(0) for item in row.items("a list of indices")) for row in rows]
    return tuple(reversed(masks))


def _input_size(script: Script | None, assumed: Assumptions) -> tuple[int, int]:
    shape = script and script.get("input_shape")
    own_wh, because = _USUAL_WH, "as in the stock train.py"
    sides = ([item for _, item in shape.entries()][:2] or [shape, shape]) if shape else []
    if shape and [type(side.value) for side in sides] == [int, int]:
        own_wh = sides[1].whole(_CELL_PX), sides[0].whole(_CELL_PX)
        because = f"as in {shape.source.path}"
    assumed.append(assumed_size(own_wh, because))
    return own_wh


def _path_advice(source: ConfigText, script: Script | None) -> str:
    named = script and script.get("anchors_path")
    if named and re.split(r"[/\\]", str(named.value))[-1] == source.path.name:
        return f"train.py reads {named.value}: a copy under another name is not used."
    return "In train.py, set anchors_path to the file with the new anchors."


def _with_size_advice(own_wh: tuple[int, int], found: Description) -> Description:
    w, h = found.detector.input_size
    advice = f"Set input_shape to ({h}, {w}) in train.py."
    return found if (w, h) == own_wh else found.advising(advice)


class Script:
    """A project's train.py. A setting is a variable, attribute, dict key or flag with its name.

    Forks often move the settings to a config.py, so that file is read first.
    """

    def __init__(self, source: ConfigText, assumed: Assumptions) -> None:
        self.source, self._assumed = source, assumed
        imports_config = re.search(r"^from +config +import", source.text, re.M)
        self._settings: dict[str, list[Node]] = {}
        for file in (*self._files("config.py" if imports_config else ""), source):
            in_order = sorted(_settings(parse_python(file)), key=lambda found: found[1].lineno)
            for name, node in evaluate_settings(file, in_order):
                # Forks write ANCHORS_MASK, anchor_masks and so on.
                usual_name = re.sub(r"^anchors?_(mask|path)s?$", r"anchors_\1", name.lower())
                self._settings.setdefault(usual_name, []).append(node)

    def values(self, name: str) -> list[Node]:
        """The values of `name`, in order. Those known only by running are left out."""
        nodes = self._settings.get(name, [])
        return [node for node in nodes if all(n.value is not UNKNOWN for _, n in node.walk())]

    def get(self, name: str) -> Node | None:
        return self.last_of(name, self.values(name))

    def last_of(self, name: str, values: list[Node]) -> Node | None:
        if any(node.plain() != values[-1].plain() for node in values):
            self._assumed.append(
                f"{name} is set more than once; the value at {values[-1].place} is used."
            )
        return values[-1] if values else None

    def number(self, name: str, default: float) -> float:
        """The setting if it is a number or a truth value, and else `default`."""
        node = self.get(name)
        return float(node.value) if node and isinstance(node.value, int | float) else default

    def code_of(self, name: str) -> str:
        """The text of another file of the project. Empty if there is none."""
        return "".join(file.text for file in self._files(name))

    def _files(self, name: str) -> list[ConfigText]:
        path = self.source.path.parent / name
        return [ConfigText.read(path)] if os.path.isfile(path) else []


def _find_script(folder: Path, assumed: Assumptions) -> Script | None:
    """The train*.py in `folder` or one above it, if it is one that loads an anchors file."""
    above = Path(os.path.normpath(folder / os.pardir))
    paths = [path for place in (folder, above) for path in sorted(place.glob("train*.py"))]
    paths.sort(key=lambda path: path.name != "train.py")
    for path in filter(os.path.isfile, paths[:_MAX_SCRIPTS]):
        source = ConfigText.read(path)
        if not _SETTINGS.search(source.text):
            continue
        try:
            return Script(source, assumed)
        except ConfigError as error:
            # Without masks there is little to lose, and old scripts are in Python 2.
            if "anchors_mask" in source.text:
                raise
            assumed.append(f"The script's settings are the usual ones ({error}).")
    return None


def _assigned(target: ast.expr | None, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)), _:
            yield name, value
        case ast.Tuple(targets), ast.Tuple(values):
            for pair in zip(targets, values, strict=False):
                yield from _assigned(*pair)


def _settings(module: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for part in ast.walk(module):
        match part:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield from _assigned(target, value)
            case ast.Dict(keys, values):
                for pair in zip(keys, values, strict=True):
                    yield from _assigned(*pair)
            case ast.Call(
                ast.Attribute(_, "add_argument"), [*_, ast.Constant(str(flag))], keywords
            ):
                name = flag.lstrip("-").replace("-", "_")
                yield from ((name, word.value) for word in keywords if word.arg == "default")
