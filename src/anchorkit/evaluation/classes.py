"""Finds which of the dataset's classes each of a model's ids stands for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from anchorkit.datasets import GroundTruth
from anchorkit.errors import AnchorkitError, Problem, argument, listed
from anchorkit.evaluation.scoring import MATCH_IOU, OTHER_CLASS, Found, Labels, overlaps
from anchorkit.geometry.arrays import Bools, Ints

_COCO_IDS = sorted({*range(1, 91)} - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_TO_91 = dict(enumerate(_COCO_IDS))
_TO_80 = {coco_id: i for i, coco_id in _TO_91.items()}
_SHIFTS: dict[str, Callable[[int], int]] = {
    "": lambda i: i,
    "The predictions' class ids are one too high for this dataset": lambda i: i - 1,
    "The predictions' class ids are one too low for this dataset": lambda i: i + 1,
    "The predictions use COCO's 91 ids, and not its 80": lambda i: _TO_80.get(i, -1),
    "The predictions use COCO's 80 ids, and not its 91": lambda i: _TO_91.get(i, -1),
    "The predictions count COCO's 80 classes from 1": lambda i: _TO_91.get(i - 1, -1),
}
# Pascal VOC and Darknet have other words for these than COCO.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_MIN_VOTES = 5
_MOSTLY = 0.6
_NAMES_SHOWN = 5


def renumber(
    founds: Sequence[Found], names: Mapping[int, str], truth: GroundTruth, labels: Labels
) -> tuple[list[Found], list[Problem | str]]:
    """By name where both sides have names, and else by the numbering that the boxes bear out.

    The first of one model's `founds` decides. Returns all of them, and what the user must know.
    """
    ids = np.unique(np.concatenate([found.class_id for found in founds]))
    tables, problems = _tables(names, truth)
    readings = [
        (np.array([table.get(shift(i), OTHER_CLASS) for i in ids.tolist()], np.intp), reason)
        for shifted, shift in _SHIFTS.items()
        for ordered, table in tables.items()
        for reason in [shifted or ordered]
    ]
    voter, true_class = _votes(founds[0], labels)
    agrees = [to_class[ids.searchsorted(voter)] == true_class for to_class, _ in readings]
    n_known = [(to_class != OTHER_CLASS).sum() for to_class, _ in readings]
    best = max(range(len(readings)), key=lambda i: (n_known[i] >= n_known[0], agrees[i].sum()))
    # A shift must not excuse a model that only confuses two classes.
    gained, lost = agrees[best] & ~agrees[0], agrees[0] & ~agrees[best]
    has_no_0 = 0 not in tables[""] and not names  # as COCO's files, which count from 1
    counts_from_0 = has_no_0 and (voter[gained] == 0).sum() >= _MIN_VOTES
    is_shift = n_known[best] > n_known[0] or len({*voter[gained]}) > 1 or counts_from_0
    best = best if is_shift and gained.sum() > 3 * lost.sum() else 0
    to_class, reason = readings[best]
    notes: list[Problem | str] = [*problems]
    if best:
        notes.append(f"{reason}; the boxes show it, and they were read so.")
    if not names and (n_unknown := len(ids) - n_known[best]):
        notes.append(
            f"Classes are matched by number, and the dataset lacks {n_unknown:,} of the model's "
            f"ids; pass {argument('names')} if the two count differently."
        )
    # A named class that the dataset lacks may lie on any box, as "truck" does on cars.
    is_excused = bool(names) and agrees[best].any()
    counts = (to_class[ids.searchsorted(voter)] != OTHER_CLASS) | (not is_excused)
    notes += _disagreement(voter[counts], true_class[counts], agrees[best][counts], truth)
    ours = [found._replace(class_id=to_class[ids.searchsorted(found.class_id)]) for found in founds]
    return ours, notes


def _tables(
    names: Mapping[int, str], truth: GroundTruth
) -> tuple[dict[str, dict[int, int]], list[Problem]]:
    """The ways to read an id, the most likely first, each under the reason to choose it."""
    n_boxes = np.bincount(truth.class_id, minlength=len(truth.class_names))
    # Of two classes with one name, the one with boxes is meant.
    ours = {_plain(truth.class_names[i]): i for i in n_boxes.argsort(kind="stable").tolist()}
    own_ids = {int(key): i for key, i in truth.category_ids.items() if key.isdecimal()}
    if 0 in own_ids and not n_boxes[own_ids[0]]:  # Roboflow's heading, or a background
        del own_ids[0]
    in_order = [own_ids[key] for key in sorted(own_ids)] or range(len(n_boxes))
    by_order = dict(enumerate(in_order))
    by_number = {"": own_ids or by_order, "The predictions count the classes from 0": by_order}
    if any(all(map(_is_number, side)) for side in (names.values(), truth.class_names)):
        return by_number, []

    by_name = {i: ours[_plain(name)] for i, name in names.items() if _plain(name) in ours}
    lacking = [truth.class_names[i] for i in sorted({*n_boxes.nonzero()[0]} - {*by_name.values()})]
    if not lacking:
        return {"": by_name}, []
    lack = f"the model has no class named {listed(lacking, _NAMES_SHOWN)}"
    if names.keys() == by_order.keys() and by_name.items() <= by_order.items():
        message = f"{lack}; it has as many classes as the dataset, so they are matched in order"
        return {"": by_order}, [Problem("class_names_differ", message)]
    fix = f"pass {argument('names')} with the dataset's name for each of the model's classes"
    if not by_name:
        raise AnchorkitError(f"{lack}. It has {listed(names.values(), _NAMES_SHOWN)}; {fix}")
    message = f"{lack}, which count as missed; {fix}, or choose with {argument('classes')}"
    return {"": by_name}, [Problem("class_names_differ", message)]


def _votes(found: Found, labels: Labels) -> tuple[Ints, Ints]:
    """For each box that is detected, the class of its most confident detection, and its own."""
    # A few hundred images decide it as well as all.
    step = 1 + labels.n_images // 500
    found = found.only(found.image % step == 0) if step > 1 else found
    pairs = overlaps(labels, found)
    fits = np.flatnonzero((pairs.iou >= MATCH_IOU) & labels.counts[pairs.box])
    fits = fits[np.argsort(-found.confidence[pairs.detection[fits]], kind="stable")]
    boxes, first = np.unique(pairs.box[fits], return_index=True)
    return found.class_id[pairs.detection[fits[first]]], labels.class_id[boxes]


def _disagreement(ids: Ints, true_class: Ints, agrees: Bools, truth: GroundTruth) -> list[Problem]:
    """A problem if an id and a class mostly go with each other, but are not read as one."""
    none_agrees = len(ids) >= _MIN_VOTES and not agrees.any()
    n_of_id, n_of_class = Counter(ids), Counter(true_class)
    wrong = Counter(zip(ids[~agrees], true_class[~agrees], strict=True))
    lies_on = [
        f"id {i} on {truth.class_names[class_id]}"
        for (i, class_id), count in wrong.most_common()
        if none_agrees or count >= max(_MIN_VOTES, _MOSTLY * max(n_of_id[i], n_of_class[class_id]))
    ]
    if not lies_on:
        return []
    message = (
        "the class ids may be in another order, since these mostly lie on another class: "
        f"{listed(lies_on, _NAMES_SHOWN)}. Pass the model's classes as {argument('names')}"
    )
    return [Problem("class_ids_differ", message)]


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(plain, plain)


def _is_number(name: str) -> bool:
    """What readers and exporters call a class that has no name."""
    return re.fullmatch(r"(class)?\d+", name) is not None
