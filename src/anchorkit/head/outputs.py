"""One interface to a head's outputs, whichever runtime produced them, and checks of their values.

The checks find what cannot be right: a missing or doubled sigmoid, NaN and infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np

from anchorkit.errors import AnchorkitError, argument, require_choice
from anchorkit.geometry.arrays import (
    Array,
    Bools,
    Floats,
    astype,
    is_tensor,
    namespace,
    numbers,
    permute,
    to_numpy,
)
from anchorkit.geometry.placement import Size, size_wh
from anchorkit.head.coding import Activated
from anchorkit.head.layouts import Arrangement, arrange
from anchorkit.head.spec import HeadSpec, OutputLayout, slot_counts

Quantization: TypeAlias = Sequence[Any]
"""A `(scale, zero_point)` for each output, or one pair for all."""

OBJECTNESS = 4
_FLOAT16_MINUS_INF = 0xFC00
_LAYOUTS = (None, *get_args(OutputLayout))
_SAMPLE_CELLS = 32
_SLACK = 0.05  # probabilities that were once quantised can miss 0 and 1
_TWICE_LOW, _TWICE_HIGH = 0.495, 0.736  # the sigmoids of 0 and 1, give or take an 8-bit step
_MAX_MEAN_CELLS = 12  # offsets and distances are a few cells; the mean centre is half the input
_FAR_BELOW = 3  # background's class logits lie about 10 below a box's values
_MAX_ROUNDED = 2.0  # however coarse the step, a probability is not rounded to more
MAX_FRACTION = 2.0  # a decoded centre may lie a little outside the input


class Part(NamedTuple):
    """Fields of one output, in the runtime's own memory and data type."""

    stored: Array  # (images, fields, anchors, cells)
    quantization: tuple[float, float] | None

    def real(self, stored: Array) -> Array:
        """Some of `stored` as real (dequantised) values, in at least float32."""
        if stored.dtype.itemsize < 4 or self.quantization:
            stored = astype(stored, namespace(stored).float32)
        if not self.quantization:
            return stored
        scale, zero_point = self.quantization
        return (stored - zero_point) * scale

    def field(self, index: int | slice) -> Floats:
        """The real values of these fields in the first image."""
        return self.real(to_numpy(self.stored[0, index]))

    def slots_above(self, image: int, floor: float) -> Bools:
        """(anchors, cells): true where a field is NaN, above `floor`, or at most a step below.

        It converts the threshold to the stored type, which is faster than converting every value.
        """
        scores = to_numpy(self.stored[image])
        if len(scores) > 1 and scores.dtype != np.float16:
            scores = scores.max(axis=0, keepdims=True)
        above: Array = self._above(np.ascontiguousarray(scores), floor)
        return above[0] if len(above) == 1 else above.any(axis=0)

    def _above(self, scores: Array, floor: float) -> Bools:
        if self.quantization:
            scale, zero_point = self.quantization
            floor = floor / scale + zero_point
        if scores.dtype.kind != "f":
            return scores >= math.floor(floor)
        if scores.dtype.itemsize > 2:
            return ~(scores < floor)
        # NumPy compares float16 in software. Read as integers, the bits of positive numbers rise
        # with their value, and those of negative ones lie above them and rise with their size.
        bits, stored = int(np.float16(floor).view(np.uint16)), scores.view(np.uint16)
        above = stored.view(np.int16) >= bits if floor > 0 else stored <= bits | 0x8000
        return above | (stored > _FLOAT16_MINUS_INF)  # NaN may have either sign


class Level(NamedTuple):
    parts: list[Part]  # their fields follow one another
    gate: Part  # objectness, or else the classes: no confidence of a slot exceeds the highest

    def fields(self, image: int, anchor: Any, cell: Any) -> Floats:
        """(slots, fields) real values. No others are converted."""
        found = [
            part.real(to_numpy(permute(part.stored, (0, 2, 3, 1))[image, anchor, cell]))
            for part in self.parts
        ]
        return found[0] if len(found) == 1 else np.concatenate(found, axis=-1)


class Outputs(NamedTuple):
    levels: list[Level]  # in the head's order; rows count as one level of one anchor
    layout: OutputLayout
    activated: Activated
    known_input_wh: tuple[int, int] | None
    box_fields: int
    extra: Part | None  # what follows the scores

    @property
    def first(self) -> Part:
        return self.levels[0].parts[0]

    @property
    def n_images(self) -> int:
        return len(self.first.stored)

    @property
    def is_final(self) -> bool:
        """Whether the rows are detections, which need no NMS."""
        return self.layout.startswith("final")

    @property
    def decoded(self) -> bool:
        return self.layout.startswith(("decoded", "final"))

    @property
    def is_fractions(self) -> bool:
        return self.layout.endswith("fractions")

    @property
    def input_wh(self) -> tuple[int, int]:
        if self.known_input_wh is None:
            raise AnchorkitError(
                f"outputs in layout {self.layout!r} do not show the width and height of the "
                "network's input; pass input_size=(width, height)"
            )
        return self.known_input_wh


def read_outputs(
    head: HeadSpec,
    outputs: Array | Sequence[Array],
    layout: OutputLayout | None,
    activated: Activated,
    quantization: Quantization | None,
    input_size: Size | None,
) -> Outputs:
    """Checks the shapes and the options. Copies no values, and reads some only to choose rows."""
    require_choice("layout", layout, _LAYOUTS)
    require_choice("activated", activated, (False, True, "except_wh"))
    arrays: Sequence[Array] = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    if not all(isinstance(array, np.ndarray) or is_tensor(array) for array in arrays):
        kinds = ", ".join(type(array).__name__ for array in arrays)
        raise AnchorkitError(f"outputs holds {kinds}; expected NumPy arrays or torch tensors")
    input_wh = None if input_size is None else size_wh(input_size, "input_size")
    shapes = tuple([tuple(map(int, array.shape)) for array in arrays])
    fits = arrange(head, shapes, layout, input_wh)
    pairs = quantization_pairs(arrays, quantization)
    for fit in fits:
        found = _viewed(head, arrays, pairs, fit, activated)
        is_only_choice = fit is fits[-1] and not found.is_final
        if layout or is_only_choice or not found.n_images or _values_fit(head, found):
            break
    else:
        arrange(head, shapes, "decoded", input_wh)  # raises, and says which classes would fit
    if found.layout == "rows" and input_wh:
        check_row_count(head, found)
    if layout is None and found.layout == "rows" and found.n_images and not activated:
        # YOLOX's own export leaves the boxes as they are, but applies the sigmoid to the scores.
        return found._replace(activated=found_activation(head, found))
    return found


def _viewed(
    head: HeadSpec,
    arrays: Sequence[Array],
    pairs: Sequence[tuple[float, float] | None],
    fit: Arrangement,
    activated: Activated,
) -> Outputs:
    has_scores = not fit.layout.startswith("final")
    is_one_score = head.coding.has_objectness or not has_scores
    levels, extra = [], None
    for views in fit.views:
        parts = [
            Part(permute(arrays[i].reshape(shape), axes), pairs[i]) for i, shape, axes in views
        ]
        if has_scores and (n := fit.extra_fields):
            stored, pair = parts[0]
            parts, extra = [Part(stored[:, :-n], pair)], Part(stored[:, -n:], pair)
        (stored, pair), start = (parts[1], 0) if len(parts) > 1 else (parts[0], fit.box_fields)
        gate = Part(stored[:, start : start + 1 if is_one_score else None], pair)
        levels.append(Level(parts, gate))
    return Outputs(levels, fit.layout, activated, fit.input_wh, fit.box_fields, extra)


def _values_fit(head: HeadSpec, rows: Outputs) -> bool:
    """Whether the first image's values are of the kind and in the unit that the layout says."""
    # The one detection of an image may start at its left edge, so the right corner is taken.
    x, input_wh = rows.first.field(2 if rows.is_final else 0), rows.known_input_wh
    if rows.is_final:
        # A row for every slot is no choice among them, unless the input is tiny.
        n_slots = sum(slot_counts(head, input_wh)) if input_wh else 0
        if x.size == n_slots > (head.traits.max_det or 0) or not is_final(rows.first):
            return False
    if rows.is_fractions:
        return bool(0 < x.max() <= MAX_FRACTION and x.min() > -MAX_FRACTION)
    return rows.decoded or bool(abs(x).mean() < _MAX_MEAN_CELLS)


def is_final(rows: Part) -> bool:
    """Whether a box is followed by a confidence and a class, and not by two scores."""
    confidence, class_id = rows.field(np.s_[4:6])[:, 0]
    slack = rows.quantization[0] / 2 if rows.quantization else 0
    is_class = class_id.min() >= 0 and abs(class_id - class_id.round()).max() <= slack
    # Eight bits leave only zeros of a class that is absent, and zeros look sorted.
    is_led = confidence[0] > 0 or not rows.field(np.s_[5:]).any()
    is_sorted = is_led and (np.diff(confidence) <= 0).all()
    return bool(is_class and (is_sorted or class_id.max() > _MAX_ROUNDED))


def found_activation(head: HeadSpec, outputs: Outputs) -> Activated:
    """Logits are negative for background and for boxes smaller than their anchor. No sigmoid is."""

    def is_ever_negative(parts: list[Part], fields: int | slice) -> bool:
        # A quantised probability can miss 0 by a step.
        return any(part.field(fields).min() < -(part.quantization or (0,))[0] for part in parts)

    if is_ever_negative([level.gate for level in outputs.levels], 0):
        return False
    boxes = [level.parts[0] for level in outputs.levels]
    is_raw_wh = head.coding.activates_box and is_ever_negative(boxes, slice(2, 4))
    return "except_wh" if is_raw_wh else True


def quantization_pairs(
    arrays: Sequence[Array], quantization: Quantization | None
) -> Sequence[tuple[float, float] | None]:
    if quantization is None:
        for array in arrays:
            if not (array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f"):
                raise AnchorkitError(
                    f"an output holds {array.dtype}; pass {argument('quantization')} with the "
                    "scale and zero point of each output, in their order"
                )
        return [None] * len(arrays)
    table = numbers("quantization", quantization)
    if table.shape in ((2,), (len(arrays), 2)):
        pairs = [table.tolist()] * len(arrays) if table.ndim == 1 else table.tolist()
        if all(0 < scale < math.inf and zero.is_integer() for scale, zero in pairs):
            return [(scale, zero) for scale, zero in pairs]
    raise AnchorkitError(
        f"{argument('quantization')} is {quantization!r}; expected a scale and a zero point for "
        f"each of the {len(arrays)} outputs: a positive scale, then a whole number"
    )


def check_activation(head: HeadSpec, outputs: Outputs) -> None:
    """Raises if the first image's values contradict `activated`, the layout or the classes.

    A few slots are nearly always enough. All slots are checked only if these look wrong.
    """
    if not outputs.n_images:
        return
    if outputs.is_final:
        return _check_final(head, outputs)
    if outputs.extra and _are_scores(outputs.extra.field(0)):
        classes = head.classes + outputs.extra.stored.shape[1]
        raise AnchorkitError(
            f"more scores follow the {head.classes} classes; classes={classes} would fit"
        )
    step = max(outputs.first.stored.shape[-1] // _SAMPLE_CELLS, 1)
    fields, n_box = outputs.levels[0].fields(0, 0, np.s_[::step]).T, outputs.box_fields
    if not outputs.decoded and n_box < head.coding.box_widths[0] and fields[:4].min() < -0.5:
        raise AnchorkitError(
            f"the 4 channels that {head.classes} classes leave for the box are negative, so "
            "they are not distances; check the classes and reg_max"
        )
    is_tie = len(fields) == 2 * n_box and len(outputs.levels[0].parts) == 2 and not outputs.decoded
    if is_tie and fields[:n_box].mean() < fields[n_box:].mean() - _FAR_BELOW:
        raise AnchorkitError("boxes and classes have one shape, so the boxes must come first")
    if outputs.activated or outputs.decoded:
        # Quantised background is one flat value, which alone would prove nothing.
        if _looks_activated_twice(fields[n_box:]) or _probability_problem(head, outputs, fields):
            fields = _all_slots(outputs)
            check_finite(fields, n_box, image=0)
            if problem := _probability_problem(head, outputs, fields):
                raise AnchorkitError(problem)
    elif min(fields[n_box].tolist()) >= -_SLACK:
        _check_logits(head, _all_slots(outputs), n_box)


def check_finite(fields: Floats, n_box: int, image: int) -> None:
    """Raises on NaN or infinity in `fields` (fields, slots). A score may be -inf: a mask."""
    if math.isfinite(np.vdot(fields.T, fields.T)):  # the fastest test of all values
        return
    if not (fields.max() < np.inf and fields[:n_box].min() > -np.inf):
        raise AnchorkitError(
            f"the outputs for image {image} hold NaN or infinity, so boxes cannot be decoded. "
            "Usual causes: an overflow in float16, NaN in the input, or training that diverged"
        )


def _all_slots(outputs: Outputs) -> Floats:
    levels = [level.fields(0, slice(None), slice(None)) for level in outputs.levels]
    return np.concatenate([fields.reshape(-1, fields.shape[2]) for fields in levels]).T


def check_row_count(head: HeadSpec, outputs: Outputs) -> None:
    """With a wrong input size, rows would give wrong boxes and no error."""
    (w, h), n_rows = outputs.input_wh, outputs.first.stored.shape[-1]
    if n_rows != (expected := sum(slot_counts(head, (w, h)))):
        raise AnchorkitError(
            f"the output has {n_rows:,} rows, but an input of {w}x{h} gives {expected:,}; pass the "
            f"{argument('size')} that the model ran at, and outputs from before NMS"
        )


def _check_final(head: HeadSpec, outputs: Outputs) -> None:
    class_id = outputs.first.field(5).round()
    if not 0 <= class_id.min() <= class_id.max() < head.classes:
        raise AnchorkitError(
            f"final detections hold classes from {class_id.min():g} to {class_id.max():g}, but the "
            f"head has {head.classes}"
        )


def are_probabilities(values: Floats) -> bool:
    """Also if they are quantised too coarsely."""
    return bool(values.min() >= -_SLACK and values.max() <= _MAX_ROUNDED)


def _are_scores(values: Floats) -> bool:
    """Most slots are background. The numbers of masks and keypoints spread much more."""
    return _within_unit(values) and bool(values.mean() < 0.25)


def _check_logits(head: HeadSpec, fields: Floats, n_box: int) -> None:
    """Raises on a trained model's probabilities: mostly background, and centres near 0.5.

    Synthetic logits, such as zeros or uniform noise, do not show both signs.
    """
    fix: Activated = _within_unit(fields[n_box:]) and bool(fields[n_box].mean() < 0.4)
    if not head.coding.activates_box:
        fix = fix and bool(fields[n_box:].any())
    elif fix := fix and _within_unit(fields[:2]) and bool(fields[:2].mean() > 0.25):
        fix = _within_unit(fields[2:4]) or "except_wh"
    if fix:
        raise AnchorkitError(
            "every score in the outputs lies between 0 and 1, so the model has applied the "
            f"sigmoid already; {_pass_activated(fix)}"
        )


def _probability_problem(head: HeadSpec, outputs: Outputs, fields: Floats) -> str | None:
    """What is wrong with `fields` (fields, slots) as activated or decoded values."""
    first_score = fields[outputs.box_fields].tolist()
    low, high = min(first_score), max(first_score)
    if low < -_SLACK or high > (_MAX_ROUNDED if outputs.decoded else 1 + _SLACK):
        fix = "pass each level's raw output instead" if outputs.decoded else _pass_activated(False)
        return f"scores run from {low:.3g} to {high:.3g}, so no sigmoid was applied; {fix}"
    if _TWICE_LOW <= low < high and _looks_activated_twice(fields[outputs.box_fields :]):
        return (
            "every score in the outputs lies between 0.5 and 0.73, so a sigmoid was applied "
            "twice; remove one from the model or from the code that runs it"
        )
    if outputs.decoded:
        return _row_problem(head, outputs, fields)
    return _box_problem(head, outputs, fields) if head.coding.activates_box else None


def _row_problem(head: HeadSpec, outputs: Outputs, fields: Floats) -> str | None:
    x = fields[0].tolist()
    if outputs.is_fractions and max(x) > MAX_FRACTION:
        return f"the boxes are in pixels; pass {argument('layout', 'decoded')}"
    if not outputs.is_fractions and 0 < max(x) <= MAX_FRACTION:
        return f"the boxes are input fractions; pass {argument('layout', 'decoded_fractions')}"
    # Other anchor-free models give rows of the same shape. A far corner moves with the near one.
    near, far = fields[:2, : len(x) // 3 + 1], fields[2:4, : len(x) // 3 + 1]  # the finest level
    if (far >= near).all() and (far - near).var(1).sum() < near.var(1).sum() / 2:
        return "the rows hold corners; expected centres and sizes, as Ultralytics exports them"
    return None


def _box_problem(head: HeadSpec, outputs: Outputs, fields: Floats) -> str | None:
    sizes_activated = _within_unit(fields[2:4])
    if outputs.activated != "except_wh" and not sizes_activated:
        return f"w and h lie outside 0 to 1, so they had no sigmoid; {_pass_activated('except_wh')}"
    if outputs.activated == "except_wh" and sizes_activated and fields[2:4].std() > _SLACK:
        return f"w and h lie between 0 and 1, so they had the sigmoid too; {_pass_activated(True)}"
    if head.softmax and abs(fields[5:].sum(axis=0).mean() - 1) > 0.25:
        return "the class scores do not add up to 1, so the head's softmax was not applied"
    return None


def _pass_activated(value: Activated) -> str:
    # The command's option takes a value, which `argument` would leave out for True.
    return f"pass {argument('activated')}={value!r}"


def _looks_activated_twice(scores: Floats) -> bool:
    # The first value nearly always settles it, and the others lie far apart in memory.
    return scores[0, 0] >= _TWICE_LOW and _TWICE_LOW <= scores.min() <= scores.max() <= _TWICE_HIGH


def _within_unit(values: Floats) -> bool:
    return bool(abs(values - 0.5).max() <= 0.5 + _SLACK)
