"""The config.json of experiencor's keras-yolo3."""

from __future__ import annotations

from functools import partial

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    WIDE_ASSUMPTION,
    Description,
    ReadOptions,
    scaled_side,
)
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, rewrite
from anchorkit.configs.syntax.yaml_tree import parse_json
from anchorkit.configs.trainer import THREE_BY_THREE, Command, Trainer
from anchorkit.detector import AnchorList, Detector, Preprocessing
from anchorkit.detector.assigners import BestShape
from anchorkit.detector.augmentation import Augmentation, InputSizes, Scale
from anchorkit.geometry.placement import MAX_SIDE_PX

EXPERIENCOR = Trainer(
    "keras-yolo3 (experiencor)",
    equal_counts=True,
    fixed_masks=THREE_BY_THREE,
    takes_classes_from_data=True,
    square_input=True,
    command=Command("python train.py -c {config}"),
)

_STRIDES = (8, 16, 32)
_CELL_PX = max(_STRIDES)
_SIZE_KEYS = ("min_input_size", "max_input_size")


def read(source: ConfigText, options: ReadOptions) -> Description:
    tree = parse_json(source)
    model = tree.need("model")
    listed = model.need("anchors")
    anchors = np.array(listed.flat_pairs())
    if len(anchors) != 9:
        raise listed.error(f"{len(anchors)} anchors; keras-yolo3 takes exactly 9 (18 numbers)")
    side = model.need("max_input_size").whole(_CELL_PX)
    labels, train = model.get("labels"), tree.get("train")
    return Description(
        path=source.path,
        trainer=EXPERIENCOR,
        detector=Detector(
            AnchorList(anchors, THREE_BY_THREE, _STRIDES),
            BestShape(),
            Preprocessing((side, side), "letterbox"),
        ),
        # With no labels the trainer takes all that it finds in the data.
        classes=len(labels.entries()) or None if labels else None,
        loss_settings={"ignore_thresh": train.number_at("ignore_thresh", 0.5) if train else 0.5},
        head_options={"flavour": "v3"},
        assumptions=[WIDE_ASSUMPTION],
        anchors_at=listed,
        follow=partial(_with_sizes, model),
    )


def _with_sizes(model: Node, found: Description) -> Description:
    side = max(found.detector.input_size)
    low, high = sorted(_size_range(model, side))
    sizes = tuple((n * _CELL_PX,) * 2 for n in range(low // _CELL_PX, high // _CELL_PX + 1))
    augmentation = Augmentation((Scale(0.25, 2, width_only=True), InputSizes(sizes, (side, side))))
    return found.with_preprocessing(input_size=(side, side), augmentation=augmentation)


def write(source: ConfigText, config: Config) -> ConfigText:
    model = parse_json(source).need("model")
    values = dict(zip(_SIZE_KEYS, _size_range(model, config.input_size[0]), strict=True))
    changes = [*values.items(), ("anchors", config.detector.anchors.wh_px.ravel().tolist())]
    return source.spliced(s for key, value in changes for s in rewrite(model.need(key), value))


def _size_range(model: Node, largest: int) -> list[int]:
    """The smallest and largest training size, in proportion once the latter is `largest`."""
    sides = [model.need(key).whole(_CELL_PX) for key in _SIZE_KEYS]
    if not sides[0] <= sides[1] <= MAX_SIDE_PX:
        raise model.need("max_input_size").unexpected(f"from min_input_size to {MAX_SIDE_PX:,}")
    return [scaled_side(side, largest / sides[1], _CELL_PX) for side in sides]
