"""Reads and writes the line of anchors. All else is set in the project's code."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from anchorkit.configs.config import Config
from anchorkit.configs.description import (
    Assumptions,
    Description,
    ReadOptions,
)
from anchorkit.configs.problems import mask_problems
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node, comma_list, in_units, rewrite
from anchorkit.configs.trainer import UNUSED_ANCHOR_PX, Command, Trainer
from anchorkit.configs.trainers.anchors_file.projects import recognise, v2_unit_px
from anchorkit.configs.trainers.anchors_file.script import Script, find_script
from anchorkit.detector import AnchorList, Detector
from anchorkit.errors import ConfigError


def read(source: ConfigText, options: ReadOptions) -> Description:
    assumed: Assumptions = []
    listed = _listed(source)
    script = find_script(source.home, assumed)
    project = recognise(listed, script, assumed)
    masks, is_v2 = project.masks, project.flavour == "v2"
    unit_px = v2_unit_px(listed) if is_v2 else 1
    anchors = np.array(listed.flat_pairs((unit_px, unit_px)))
    is_used = np.isin(range(len(anchors)), np.concatenate(masks))
    if project.skips_unused:
        anchors[~is_used] = UNUSED_ANCHOR_PX
    harmless = np.flatnonzero(anchors.max(axis=1) <= UNUSED_ANCHOR_PX).tolist()
    return Description(
        path=source.path,
        trainer=Trainer(
            project.name,
            equal_counts=True,
            fixed_masks=masks,
            takes_classes_from_data=True,
            letterboxes_to_detect=project.letterboxes_to_detect,
            command=None if is_v2 else Command("python train.py"),
            advice=project.advice if is_v2 else (*_path_advice(source, script), *project.advice),
        ),
        detector=Detector(
            AnchorList(anchors, masks, project.strides), project.assigner, project.preprocessing
        ),
        loss_settings={"ignore_thresh": 0.5} if project.flavour == "v3" else {},
        problems=tuple(mask_problems(len(anchors), masks, listed.problem, harmless=harmless)),
        head_options={"flavour": project.flavour},
        assumptions=assumed,
        anchors_at=listed,
        anchor_unit="cells" if unit_px > 1 else "pixels",
        follow=None if is_v2 else partial(_with_size_advice, project.preprocessing.input_size),
    )


def _with_size_advice(own_wh: tuple[int, int], found: Description) -> Description:
    w, h = found.detector.input_size
    advice = f"Set input_shape to ({h}, {w}) in train.py."
    return found if (w, h) == own_wh else found.advising(advice)


def write(source: ConfigText, config: Config) -> ConfigText:
    listed = _listed(source)
    unit_px = v2_unit_px(listed) if config.head_options == {"flavour": "v2"} else 1
    sides = in_units(config.detector.anchors.wh_px, (unit_px, unit_px), listed)
    return source.spliced(rewrite(listed, sides))


def _path_advice(source: ConfigText, script: Script | None) -> list[str]:
    named = script and script.get("anchors_path")
    if named and re.split(r"[/\\]", str(named.value))[-1] == source.path.name:
        return [f"train.py reads {named.value}: a copy under another name is not used."]
    return ["In train.py, set anchors_path to the file with the new anchors."]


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
