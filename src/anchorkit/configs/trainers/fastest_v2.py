"""The .data file of Yolo-FastestV2, which holds the model's settings beside the dataset's."""

from __future__ import annotations

import re

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import Description, ReadOptions
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, comma_list, rewritten
from anchorkit.configs.trainer import Command, Trainer, limit_in_code
from anchorkit.detector import AnchorList, Detector, Preprocessing, Ratio
from anchorkit.detector.anchors import consecutive_masks

_STRIDES = (16, 32)
_ANCHOR_T = 2
_OPTION = re.compile(r"(?<![^\r\n])[ \t]*(\w+)[ \t]*=([^\r\n#]*)")


def read(source: ConfigText, options: ReadOptions) -> Description:
    settings = _parse(source)
    listed, declared = settings.need("anchors"), settings.need("anchor_num", 0)
    wh_px = np.array(listed.flat_pairs())
    count, odd = divmod(len(wh_px), len(_STRIDES))
    if odd:
        raise listed.error(f"{len(wh_px)} anchors; expected the same number on each of 2 levels")
    # Its evaluation code builds a grid for three anchors, so the count is not ours to change.
    masks = consecutive_masks([count] * len(_STRIDES))
    own_wh = settings.need("width", 0).whole(), settings.need("height", 0).whole()
    preprocessing = Preprocessing(own_wh, "stretch")
    message = f"anchor_num is {declared.whole()}, but each level has {count} anchors"
    return Description(
        path=source.path,
        trainer=Trainer(
            "Yolo-FastestV2",
            equal_counts=True,
            fixed_masks=masks,
            command=Command("python train.py --data {config}"),
        ),
        detector=Detector(AnchorList(wh_px, masks, _STRIDES), Ratio(_ANCHOR_T), preprocessing),
        classes=settings.need("classes", 0).whole(),
        problems=() if declared.value == count else (declared.problem("num_mismatch", message),),
        anchors_at=listed,
        has_comments=False,
    ).detecting(limit_in_code(source.home, "utils/utils.py", "max_det", 300))


def write(source: ConfigText, config: Config) -> ConfigText:
    anchors = config.detector.anchors
    values = {
        "anchors": anchors.wh_px.ravel().tolist(),
        "anchor_num": anchors.counts[:1],
        "classes": [config.classes],
        "width": [config.input_size[0]],
        "height": [config.input_size[1]],
    }
    return rewritten(_parse(source), values)


def _parse(source: ConfigText) -> Node:
    """Each option as a list. Unlike in Darknet, the last copy of a key wins."""
    lists = {line[1]: comma_list(source, *line.span(2)) for line in _OPTION.finditer(source.text)}
    return Node(lists, source, 0, len(source.text), "block")
