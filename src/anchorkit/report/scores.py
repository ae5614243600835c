"""A model's scores, as blocks, JSON and a plot."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from anchorkit.evaluation import Difference, Scores
from anchorkit.evaluation.causes import CAUSES
from anchorkit.evaluation.scoring import SIZE_NAMES
from anchorkit.report.blocks import Block, Gallery, Points, Table, Text, counted, name, percent
from anchorkit.report.json import Payload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASSES_SHOWN = 4
_THUMBNAILS_EACH = 12
_FALSE_WORDS = {
    "background": "on nothing labelled",
    "poor_box": "poorly placed",
    "wrong_class": "of another class",
    "duplicate": "repeated",
}


def scores_blocks(scores: Scores, *, all_classes: bool = False) -> Iterator[Block]:
    yield Text(
        f"mAP {scores.map:.1%}, mAP50 {scores.map50:.1%}. At confidence {scores.conf_thresh:g}: "
        f"precision {scores.precision:.1%}, recall {scores.recall:.1%}.",
        "lead",
    )
    if scores.difference:
        yield from _comparison(scores.difference)
    # On one screen, a comparison takes the place of the details.
    if all_classes or not scores.difference:
        yield _misses(scores)
        yield Points("What to do", scores.advice)
        yield _sizes(scores)
        yield _classes(scores, None if all_classes else _CLASSES_SHOWN)
    if n_left_out := scores.truth.n_images - scores.images:
        yield Text(f"{counted(n_left_out, 'image')} could not be scored.", "warning")
    if scores.held_out is False:
        yield Text("The dataset trains on these images, so new ones may score lower.", "warning")
    at = ", at an input of {}x{}".format(*scores.input_size) if scores.input_size else ""
    contents = f"{counted(scores.boxes, 'box', 'boxes')} in {counted(scores.images, 'image')}{at}."
    yield Text(" ".join([contents, *scores.assumptions]), "aside")


def _comparison(difference: Difference) -> Iterator[Block]:
    gap, low, high = difference.map, difference.low, difference.high
    verdict = "Worse than" if high < 0 else "Better than" if low > 0 else "No clear gap to"
    yield Text(
        f"{verdict} the other, whose mAP is {difference.other_map:.1%}: {_points(gap)} points (95% "
        f"interval {_points(low)} to {_points(high)}).",
        "change" if high < 0 else "keep",
    )
    title = "Where the other loses" if low > 0 else "Where this one loses"
    spread = ["The loss is spread: no size, class, score or coordinate stands out."]
    yield Points(title, [*difference.where.values()] or spread * (high < 0 or low > 0))


def _points(fraction: float) -> str:
    return f"{round(100 * fraction, 1) or 0:+.1f}"


def _misses(scores: Scores) -> Table:
    n_missed, n_false = sum(scores.misses.values()), sum(scores.false_detections.values())
    rows = [
        [CAUSES[cause][0], f"{count:,}", f"{count / n_missed:.0%}"]
        for cause, count in sorted(scores.misses.items(), key=lambda item: -item[1])
        if count
    ]
    kinds = [
        f"{count:,} {words}"
        for kind, words in _FALSE_WORDS.items()
        if (count := scores.false_detections[kind])
    ]
    note = f"{counted(n_false, 'false detection')}{': ' * bool(kinds)}{', '.join(kinds)}."
    title = f"{n_missed:,} of {counted(scores.boxes, 'box is', 'boxes are')} missed"
    return Table(title, ["cause", "boxes", "share"] if rows else [], rows, note=note)


def _sizes(scores: Scores) -> Table:
    sizes = scores.by_size
    rows = [
        ["boxes", *(f"{size.boxes:,}" for size in sizes)],
        ["recall", *(percent(size.recall) for size in sizes)],
        ["AP", *(percent(size.ap) for size in sizes)],
    ]
    return Table("", [f"size ({_unit(scores)})", *(size.name for size in sizes)], rows)


def _unit(scores: Scores) -> str:
    return "input px" if scores.input_size else "image px"


def _classes(scores: Scores, limit: int | None) -> Table:
    ranked = sorted(scores.by_class, key=lambda each: each.boxes * (each.recall - 1))
    rows = [
        [name(each.name, 40), f"{each.boxes:,}", *map(percent, (each.recall, each.ap, each.ap50))]
        for each in ranked[:limit]
    ]
    heading = "class" if len(rows) == len(ranked) else f"most missed (-v shows all {len(ranked):,})"
    return Table("", [heading, "boxes", "recall", "AP", "AP50"], rows)


def scores_payload(scores: Scores) -> Payload:
    return {key: value for key, value in vars(scores).items() if key not in ("truth", "missed")}


def recall_by_size(scores: Scores) -> Figure:
    from matplotlib.figure import Figure

    from anchorkit.report.plots import COLOURS, GREY, WIDTH_IN, new_axes

    figure = Figure(figsize=(WIDTH_IN, 0.72 * WIDTH_IN))
    axes = new_axes(figure, (0.13, 0.15, 0.84, 0.74), f"box size ({_unit(scores)})", "%")
    # Each size is an octave, and the two open ends are drawn as one.
    x = [SIZE_NAMES.index(size.name) + 2.5 for size in scores.by_size]
    recall, ap, boxes = np.array([(s.recall, s.ap, s.boxes) for s in scores.by_size]).T
    share = boxes / boxes.sum()
    axes.bar(x, 100 * share, width=0.96, color=GREY, alpha=0.25, label="share of boxes")
    axes.plot(x, 100 * recall, "o-", color=COLOURS[0], label=f"recall at {scores.conf_thresh:g}")
    axes.plot(x, 100 * ap, "o-", color=COLOURS[1], label="AP")
    for stride in scores.strides:
        axes.axvline(np.log2(stride), color=GREY, linestyle=":")
        axes.text(np.log2(stride) + 0.05, 102, f"stride {stride}", va="top", fontsize=8, color=GREY)
    edges = 2 ** np.arange(3, 8)
    axes.set_xticks(np.log2(edges), map(str, edges))
    axes.set(xlim=(2, 8), ylim=(0, 103))
    axes.legend(loc="lower left", bbox_to_anchor=(-0.03, 1), ncols=3, frameon=False, fontsize=9)
    return figure


def missed_galleries(scores: Scores) -> Iterator[Gallery]:
    """For each cause, boxes from all over the dataset."""
    from anchorkit.report.plots import thumbnail

    truth = scores.truth
    for cause, rows in scores.missed.items():
        chosen = rows[:: 1 + len(rows) // (_THUMBNAILS_EACH + 1)][:_THUMBNAILS_EACH]
        images = [
            (jpeg, f"{name(truth.class_names[truth.class_id[row]], 30)}, {shown}")
            for image, file in truth.read_images(np.unique(truth.image_index[chosen]).tolist())
            for shown in [name(truth.image_names[image], 30)]
            for row in chosen[truth.image_index[chosen] == image]
            if isinstance(file, bytes) and (jpeg := thumbnail(truth, row, file))
        ]
        if len(rows):
            note = f"{len(images)} of {len(rows):,}." if images else "No image could be opened."
            yield Gallery(f"Missed: {CAUSES[cause][0]}", images, note)
