"""YOLO text: one file per image, and on each line a class and then fractions of the image.

After the class comes a box (`cx cy w h`), a box and its keypoints, or the points of a polygon or
an oriented box. Saved predictions add a confidence, a track's number or both.
"""

from __future__ import annotations

import cmath
import math
from itertools import pairwise

import numpy as np

from anchorkit.datasets import parsing
from anchorkit.datasets.cleaning import refuse_other_convention, sample_of
from anchorkit.datasets.fields import Fields
from anchorkit.datasets.images import Images
from anchorkit.datasets.parsing import number
from anchorkit.datasets.rows import Classes, LabelBatch, ParseProblem, Rows, owners
from anchorkit.datasets.trees import join
from anchorkit.errors import DatasetError, argument
from anchorkit.files import CLASS_ID
from anchorkit.geometry.arrays import Bools, Floats

_BOX_FIELDS = 5
_POLYGON_FIELDS = 7
_EXPECTED = "a class number, then cx cy w h or a polygon"
_LINES_SAMPLED = 200
_MIN_SCORED_POINTS = 12
"""Fewer of a polygon's numbers may look like scored keypoints by chance."""

_MAX_OVERHANG = 0.05
_ZIGZAG_RADIANS = math.radians(95)
"""The mean turn at a corner. It is 90 degrees or less for any convex or right-angled outline."""
_PRINTF_DIGITS = 6
"""The significant digits of %g, by which YOLO tools save labels."""
_NEARLY_ALL = 0.8
_ROWS_FORGIVEN = 3


def parse(batch: LabelBatch) -> Rows:
    fields, values = Fields(batch.contents), batch.source.class_list.keypoint_values
    long = fields.count >= _POLYGON_FIELDS
    if values is not None:
        is_pose = np.isin(fields.count - _BOX_FIELDS, (values, values + 1))
        return _rows(batch, fields, np.zeros_like(long), ~long | is_pose)
    if (fields.count > _BOX_FIELDS).any() and _are_named(fields):
        return _named_rows(batch, fields)
    if long.any() and _are_tracked(fields, long):
        return _rows(batch, fields, np.zeros_like(long))
    joined = joined_rows(fields)
    long &= ~joined
    if long.any() and _are_poses(batch, fields, long):
        rows = _rows(batch, fields, np.zeros_like(long), joined=joined)
        rows.notes.append(
            f"Read the numbers after each box as keypoints; use {argument('format', 'yolo-seg')} "
            "if they are polygons."
        )
        return rows
    return _rows(batch, fields, long, joined=joined)


def parse_outlines(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    return _rows(batch, fields, fields.count >= _POLYGON_FIELDS)


def parse_poses(batch: LabelBatch) -> Rows:
    fields = Fields(batch.contents)
    return _rows(batch, fields, np.zeros(len(fields.count), bool))


def _rows(
    batch: LabelBatch,
    fields: Fields,
    is_polygon: Bools,
    allowed: Bools | bool = True,
    joined: Bools | bool = False,
) -> Rows:
    class_id = fields.numbers(fields.first)
    if len(class_id) and np.isnan(class_id).all():
        return _named_rows(batch, fields)
    good = (fields.count >= _BOX_FIELDS) & allowed & np.logical_not(joined)
    good &= (class_id == np.floor(class_id)) & (class_id >= 0) & (class_id <= CLASS_ID)
    if (has_sixth := good & (fields.count == _BOX_FIELDS + 1)).any():
        numbers = fields.columns(has_sixth, 1, _BOX_FIELDS + 1)
        _refuse_other_convention(batch, numbers)
        # A confidence or a track's number leaves the box as it is. An angle would not.
        sixth = numbers[-1]
        good[has_sixth] = (sixth >= 0) & ((sixth <= 1) | (sixth == np.floor(sixth)))

    polygons = good & is_polygon
    cxcywh = fields.columns(good & ~polygons, 1, _BOX_FIELDS)
    corners = parsing.from_centres(cxcywh)
    plain = good.copy()
    plain[good & ~polygons] = _are_fractions(cxcywh)
    if polygons.any():
        _refuse_other_convention(batch, cxcywh)
        hulls = _hulls(fields, polygons)
        plain[polygons] = _are_fractions(hulls)
        boxes, corners = corners, np.empty((4, np.count_nonzero(good)))
        corners[:, polygons[good]], corners[:, ~polygons[good]] = hulls, boxes

    classes = Classes.numbered(class_id[good].astype(np.intp), batch.source.class_list.names)
    images = Images.of(batch.stems(), in_fractions=True)
    rows = fields.rows(good, corners, classes, images, None if polygons.any() else "cxcywh")
    rows.problems = fields.problems(good | joined, _EXPECTED)
    for i in np.flatnonzero(joined).tolist():
        reason = (
            "several boxes stand on one line; put the lost line end back, or use "
            f"{argument('format', 'yolo-seg')} if it is a polygon"
        )
        place = int(fields.file[i]), int(fields.line[i])
        rows.problems.append(ParseProblem("bad_row", reason, *place))
    _mark_irregular(rows.images, fields, plain, is_polygon)
    return rows


def _hulls(fields: Fields, polygons: Bools) -> Floats:
    n_points = (fields.count[polygons] - 1) // 2
    owner, nth = owners(n_points)
    x_at = fields.first[polygons][owner] + 2 * nth - 1
    return parsing.from_points(fields.numbers(np.array([x_at, x_at + 1])), n_points)


def _are_fractions(values: Floats) -> Bools:
    return (values.min(axis=0) >= 0) & (values.max(axis=0) <= 1)


def _are_named(fields: Fields) -> bool:
    """Whether each line starts with a word, or with a number and a word, as "3 wheeler" does."""
    starts = np.array([fields.first, fields.first + (fields.count > _BOX_FIELDS)])
    return all(np.isnan(fields.numbers(at)).any(axis=0).all() for at in (starts[:, :1], starts))


def _named_rows(batch: LabelBatch, fields: Fields) -> Rows:
    """Boxes with a class name, which may have spaces, in place of the class number."""
    good = fields.count >= _BOX_FIELDS
    box_at = fields.first + fields.count - np.arange(4, 0, -1)[:, None]
    n_numbers = np.count_nonzero(~np.isnan(fields.numbers(box_at[:, good])), axis=0)
    good[good] = (n_numbers == 4) | ((n_numbers > 0) & (fields.count[good] == _BOX_FIELDS))
    good, classes = fields.names(good, 0, fields.count - 4)
    corners = parsing.from_centres(fields.numbers(box_at[:, good]))
    images = Images.of(batch.stems(), in_fractions=True)
    images.irregular[:] = True
    if not good.any():
        classes = Classes.numbered(classes.ids, batch.source.class_list.names)
    rows = fields.rows(good, corners, classes, images, "cxcywh")
    rows.problems = fields.problems(good, _EXPECTED)
    return rows


def _refuse_other_convention(batch: LabelBatch, numbers: Floats) -> None:
    """For the (4 or 5, n) numbers of boxes. `Rows` keeps no fifth, and mixes boxes with hulls."""
    numbers = numbers[:, sample_of(0, numbers.shape[1])]
    corners, extent = parsing.from_centres(numbers[:4]), np.ones_like(numbers[:2])
    refuse_other_convention(corners, extent, "cxcywh", batch.source.shown, *numbers[4:])


def _mark_irregular(images: Images, fields: Fields, plain: Bools, is_polygon: Bools) -> None:
    """Marks the files that a trainer may read differently. Marking too many only costs time."""
    count, file = fields.count, fields.file
    is_box = count == _BOX_FIELDS
    if not is_box.all():
        has_box = np.bincount(file[is_box], minlength=len(images)) > 0
        plain_polygon = is_polygon & (count > _POLYGON_FIELDS) & (count % 2 == 1) & ~has_box[file]
        plain = plain & (is_box | plain_polygon)
        false_polygon = (count >= _POLYGON_FIELDS) & ~is_polygon
        # Backwards, so that the first line of a file is written last.
        images.false_polygon_line[file[false_polygon][::-1]] = fields.line[false_polygon][::-1]
    images.irregular[file[~plain]] = True
    images.irregular[fields.untidy_files()] = True


def _are_tracked(fields: Fields, long: Bools) -> bool:
    """Whether a confidence and a track's number follow each box. No fraction reaches 2."""
    if (fields.count[long] != _POLYGON_FIELDS).any():
        return False
    confidence, track = fields.columns(long, _BOX_FIELDS, _POLYGON_FIELDS)
    return bool((confidence <= 1).all() and (track == np.floor(track)).all() and track.max() >= 2)


def _are_poses(batch: LabelBatch, fields: Fields, long: Bools) -> bool:
    """For labels without a kpt_shape. Pose lines all have one length; polygons seldom do."""
    lengths, lines_of_length = np.unique(fields.count[long], return_counts=True)
    if lines_of_length.max() < 0.9 * lines_of_length.sum():
        return False
    length = int(lengths[lines_of_length.argmax()])
    sample = fields.count == length
    sample &= np.cumsum(sample) <= _LINES_SAMPLED
    values = fields.columns(sample, 1, length)
    box, rest, is_ambiguous = values[:4], values[4:], False
    if len(rest) % 3 < 2 and len(rest) >= 3:  # one more value is a confidence
        points = rest[: len(rest) // 3 * 3].reshape(-1, 3, rest.shape[1])
        xy, visibility = points[:, :2], points[:, 2]
        # A polygon that touches the image's edge holds 0 and 1 too, but never 2.
        are_flags = np.isin(visibility, (0, 1, 2)).all()
        if are_flags and ((visibility == 2).any() or _like_keypoints(box, xy, all_round=False)):
            return True
        is_ambiguous = _like_keypoints(box, xy, all_round=True)
        if is_ambiguous and visibility.size >= _MIN_SCORED_POINTS:
            return True
    xy = rest[: len(rest) // 2 * 2].reshape(-1, 2, rest.shape[1])
    if is_ambiguous or _like_keypoints(box, xy, all_round=True):
        file, line = batch.files[fields.file[sample][0]], fields.line[sample][0]
        raise DatasetError(
            f"{batch.source.tree.shown(join(batch.source.folder, file))}:{line}: the line may be a "
            "polygon, or a box and its keypoints; pass the data.yaml with kpt_shape, or "
            f"{argument('format', 'yolo-pose')} or {argument('format', 'yolo-seg')}"
        )
    return False


def _like_keypoints(cxcywh: Floats, points: Floats, *, all_round: bool) -> bool:
    """Whether on most lines the (k, 2, n) points lie in the box.

    With `all_round` the box must lie in the image, and the points on every side of its centre. A
    polygon's first corner, taken for a centre, lies at the edge of the others.
    """
    centre, wh = cxcywh[:2], cxcywh[2:]
    with np.errstate(all="ignore"):
        offsets = (points - centre) / wh
        in_image = np.abs(centre - 0.5) + wh / 2 < 0.52
    offsets = np.where((points == 0).all(axis=1, keepdims=True), 0, offsets)  # unlabelled points
    low, high = offsets.min(axis=0), offsets.max(axis=0)
    like_pose = (wh > 0) & (low > -0.6) & (high < 0.6)
    if all_round:
        like_pose &= in_image & (low < -0.05) & (high > 0.05)
    return bool(like_pose.all(axis=0).mean() > 0.5)


def joined_rows(fields: Fields) -> Bools:
    """The lines that hold several boxes. A few such lines among many polygons are polygons too."""
    joined = np.zeros(len(fields.count), bool)
    long = np.flatnonzero(fields.count >= 9)
    if not len(long):
        return joined
    among_boxes = 2 * len(long) <= len(joined)
    lengths = (5, 6) if (fields.count == 6).any() else (5,)  # 6 with a confidence
    n_others = 0
    for n_seen, i in enumerate(long):
        words = fields.words(fields.first[i] + np.arange(fields.count[i]))
        joined[i] = any(_are_joined(words, length, among_boxes) for length in lengths)
        n_others += not joined[i]
        if n_others > _ROWS_FORGIVEN + (1 - _NEARLY_ALL) * n_seen:
            return np.zeros_like(joined)
    if n_others <= (1 - _NEARLY_ALL) * len(long):
        for length in lengths:
            joined[long] |= fields.count[long] % (length - 1) == 1
    return joined


def _are_joined(line: list[str], row_length: int, among_boxes: bool) -> bool:
    """A line end became a space, or nothing: then the next class is glued to the last number."""
    step, words = row_length - 1, line[:1]
    for word in line[1:]:
        follows_box = len(words) > 1 and len(words) % step == 1
        if not (follows_box and _is_class(word, line[0])):
            words.append(word)
    values = [*map(number, words)]
    if len(words) <= row_length or len(words) % step != 1 or not _are_boxes(values, step):
        return False
    if len(words) < len(line) or _has_glued_digits(words, step):
        return True
    points = [complex(x, y) for x, y in zip(values[1::2], values[2::2], strict=False)]
    return _zigzags(points) and (among_boxes or not _are_keypoints(points))


def _is_class(word: str, first_class: str) -> bool:
    """Whether `word` is a whole number that is written like the first class: 7, or 7.0."""
    whole, _, decimals = word.partition(".")
    return whole.isdigit() and decimals == first_class.partition(".")[2]


def _are_boxes(values: list[float], step: int) -> bool:
    """Whether the four values after the class, and after every `step` more, are a box."""
    return all(
        size > 0 and abs(centre - 0.5) + size / 2 <= 0.5 + _MAX_OVERHANG
        for axis in (1, 2)
        for centre, size in zip(values[axis::step], values[axis + 2 :: step], strict=True)
    )


def _are_keypoints(points: list[complex]) -> bool:
    """Whether the first two points are the centre and size of a box that holds the others."""
    centre, size, *others = points
    offsets = (point - centre for point in others)
    return all(abs(o.real) <= 0.6 * size.real and abs(o.imag) <= 0.6 * size.imag for o in offsets)


def _has_glued_digits(words: list[str], step: int) -> bool:
    """Whether the numbers where two rows meet have more digits than the others were saved with."""
    at_joins, others = words[step:-1:step], [w for i, w in enumerate(words) if i % step]
    others.append(words[-1])
    if len({*map(len, others)}) == 1:  # a fixed number of decimals
        return all(len(word) > len(words[-1]) for word in at_joins)
    if all(map(_is_shortest, others)) and not all(map(_is_shortest, at_joins)):
        return True
    most = max(len(word.lstrip("0.")) for word in others)
    return most == _PRINTF_DIGITS and all(0 < len(w.lstrip("0.")) - most <= 2 for w in at_joins)


def _is_shortest(word: str) -> bool:
    """Python and %g write no digit that the value does not need, such as a glued 0."""
    return word.isdigit() or repr(number(word)) == word


def _zigzags(points: list[complex]) -> bool:
    """As points, centres and sizes lead back and forth, and not around an object."""
    edges = [end - start for start, end in pairwise([*points, *points[:2]])]
    turns = [
        abs(cmath.phase(after / before)) for before, after in pairwise(edges) if before and after
    ]
    return sum(turns) > _ZIGZAG_RADIANS * len(points)
