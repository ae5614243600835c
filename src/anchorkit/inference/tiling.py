"""Detection on tiles: a predictor that runs another on each tile, and merges the boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.errors import AnchorkitError, ModelError, argument
from anchorkit.geometry.arrays import Bools, Floats, Ints, numbers
from anchorkit.geometry.boxes import BoxPairs
from anchorkit.geometry.placement import Size
from anchorkit.geometry.tiles import Tiling
from anchorkit.head import Detections
from anchorkit.inference.images import Frame
from anchorkit.inference.predictors import Predictor, Thresholds

# Models end a cut box a pixel or two short of the border. This is a share of the tile's side.
_NEAR_BORDER = 0.01
_SAME_IOU = 0.5
_STILL_CUT = 0.6
# The other part of a cut box often has a low confidence. Under the floor, all is noise.
_PART_SHARE, _PART_FLOOR = 0.2, 0.001
_FROM_MODEL = ("class_names", "input_wh", "strides", "is_dynamic", "problems", "assumptions")
_OUTWARD = np.array([-1, -1, 1, 1])


class Tiled(Predictor):
    """NMS and the limit of detections apply to each tile, and the confidence to merged boxes."""

    tiling: Tiling

    def __init__(self, model: Predictor, tiling: Tiling) -> None:
        if not model.needs_pixels:
            raise ModelError(
                f"these detections are made already; {argument('tile')} needs the model"
            )
        self.model, self.tiling = model, tiling
        self._take_over()

    def predict(self, frame: Frame, thresholds: Thresholds) -> Detections:
        image = frame.pixels
        windows = self.tiling.windows(image.size).tolist()
        least = thresholds.conf_thresh or 0
        for_parts = thresholds._replace(
            conf_thresh=max(least * _PART_SHARE, min(least, _PART_FLOOR))
        )
        tiles = (Frame(frame.name, partial(image.crop, window)) for window in windows)
        parts = [self.model.predict(tile, for_parts) for tile in tiles]
        if self.tiling.whole_image and len(windows) > 1:
            windows.append([0, 0, *image.size])
            parts.append(self.model.predict(frame, for_parts))
        found = merge_tiles(parts, windows)
        self._take_over()
        n = np.count_nonzero(found.confidence >= least)
        return Detections(found.xyxy[:n], found.confidence[:n], found.class_id[:n])

    def scale(self, image_wh: tuple[int, int]) -> tuple[float, float] | None:
        w, h = map(min, image_wh, self.tiling.tile_wh)
        return self.model.scale((w, h))

    def reaches(self, box_wh_px: Floats) -> Bools:
        return self.model.reaches(box_wh_px) | self.tiling.whole_image

    def at_size(self, size: Size) -> Tiled:
        return Tiled(self.model.at_size(size), self.tiling)

    def _take_over(self) -> None:
        """A model learns some of these from its first outputs."""
        for name in _FROM_MODEL:
            setattr(self, name, getattr(self.model, name))


def merge_tiles(found: Sequence[Detections], windows: ArrayLike) -> Detections:
    """Merges the detections of an image's tiles, and joins the parts of boxes that they cut.

    Args:
        found: For each window, its detections after NMS, in its own pixels.
        windows: (n, 4) the corners of each in the image, which they cover. One may be the whole.

    Returns:
        The detections in pixels of the image. A box that stays cut has a lowered confidence.

    Examples:
        >>> left = ak.Detections(np.array([[60.0, 10, 100, 30]]), np.array([0.9]), np.array([0]))
        >>> right = ak.Detections(np.array([[0.0, 10, 50, 30]]), np.array([0.8]), np.array([0]))
        >>> ak.merge_tiles([left, right], [[0, 0, 100, 100], [80, 0, 180, 100]]).xyxy.tolist()
        [[60.0, 10.0, 130.0, 30.0]]
    """
    windows = numbers("windows", windows)
    if windows.shape != (len(found), 4) or not len(found):
        raise AnchorkitError(f"windows has the shape {windows.shape}; expected ({len(found)}, 4)")
    counts = [len(each) for each in found]
    view = windows.repeat(counts, axis=0)
    xyxy = np.vstack([np.reshape(each.xyxy, (-1, 4)) for each in found]) + view[:, [0, 1, 0, 1]]
    confidence = np.concatenate([each.confidence for each in found], dtype=float)
    class_id = np.concatenate([each.class_id for each in found]).astype(np.intp)
    is_inner = view != np.r_[windows[:, :2].min(axis=0), windows[:, 2:].max(axis=0)]
    margin_px = _NEAR_BORDER * np.tile(view[:, 2:] - view[:, :2], 2)
    is_cut = is_inner & ((view - xyxy) * _OUTWARD < margin_px)

    twins = _twins(xyxy, class_id, windows, np.split(np.arange(len(xyxy)), np.cumsum(counts)[:-1]))
    kept = _joined(xyxy, is_cut, confidence, twins)
    confidence *= np.where(is_cut.any(axis=1), _STILL_CUT, 1)
    kept = kept[np.argsort(-confidence[kept], kind="stable")]
    return Detections(xyxy[kept], confidence[kept], class_id[kept])


def _twins(xyxy: Floats, class_id: Ints, windows: Floats, rows: list[Ints]) -> dict[int, list[int]]:
    """For each box, those of its class in other windows that agree with it where both can see."""
    twins = defaultdict(list)
    for a, window in enumerate(windows):
        lows = np.maximum(window[:2], windows[:a, :2])
        highs = np.minimum(window[2:], windows[:a, 2:])
        for b in np.flatnonzero((lows < highs).all(axis=1)):
            first, second = (class_id[rows[a], None] == class_id[rows[b]]).nonzero()
            pairs = np.array([rows[a][first], rows[b][second]])
            seen = xyxy[pairs].reshape(2, -1, 2, 2).clip(lows[b], highs[b])
            for i, j in pairs.T[BoxPairs(*seen.transpose(0, 2, 3, 1)).iou > _SAME_IOU].tolist():
                twins[i].append(j)
                twins[j].append(i)
    return twins


def _joined(xyxy: Floats, is_cut: Bools, confidence: Floats, twins: dict[int, list[int]]) -> Ints:
    """The boxes that no better one takes in. They grow in `xyxy`, and `is_cut` follows."""
    is_taken, kept = np.zeros(len(xyxy), bool), []
    for best in np.argsort(-confidence, kind="stable").tolist():
        if is_taken[best]:
            continue
        is_taken[best], parts, taken = True, [best], []
        kept.append(best)
        for part in parts:
            for twin in sorted(twins.get(part, ()), key=lambda twin: -confidence[twin]):
                is_beyond = (xyxy[twin] - xyxy[best]) * _OUTWARD > 0
                if not is_taken[twin] and (is_beyond & is_cut[best]).any():
                    xyxy[best, is_beyond] = xyxy[twin, is_beyond]
                    is_cut[best, is_beyond] = is_cut[twin, is_beyond]
                    parts.append(twin)
                is_taken[twin] = True
                taken.append(twin)
        # A box over four tiles can leave a corner that only its other parts have as a twin.
        for corner in (each for part in taken for each in twins[part] if not is_taken[each]):
            is_inside = ((xyxy[corner] - xyxy[best]) * _OUTWARD <= 0).all()
            is_taken[corner] |= is_inside and is_cut[corner].any()
    return np.array(kept, np.intp)
