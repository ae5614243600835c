"""From a head's outputs to each image's detections."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.arrays import Floats, Ints, is_tensor, namespace, permute, to_numpy
from anchorkit.geometry.boxes import corners
from anchorkit.geometry.placement import size_wh
from anchorkit.head.activation import check_activation, check_finite
from anchorkit.head.decode import activate, boxes_px, slot_table
from anchorkit.head.nms import Overlap, nms
from anchorkit.head.outputs import OBJECTNESS, LevelOutput, Outputs
from anchorkit.head.spec import HeadSpec

NmsKind: TypeAlias = Literal["default", "greedynms", "diounms"]

V5_MAX_CANDIDATES = 30_000


@dataclass(frozen=True, eq=False)
class Detections:
    """The n detections of one image, by falling confidence. `len()` gives n.

    Attributes:
        xyxy: (n, 4) corners in pixels.
        confidence: (n,) objectness times class probability.
        class_id: (n,) counted from 0.

    Example:
        >>> found = ak.Detections(np.array([[1.0, 2, 3, 4]]), np.array([0.9]), np.array([7]))
        >>> list(found.rows())
        [(7, 0.9, [1.0, 2.0, 3.0, 4.0])]
    """

    xyxy: Floats
    confidence: Floats
    class_id: Ints

    def __len__(self) -> int:
        return len(self.confidence)

    def rows(self) -> Iterator[tuple[int, float, list[float]]]:
        """The class id, confidence and corners of each detection, as Python numbers."""
        columns = self.class_id.tolist(), self.confidence.tolist(), self.xyxy.tolist()
        return zip(*columns, strict=True)


class DetectSettings(NamedTuple):
    conf_thresh: float
    overlap: Overlap
    letterbox: bool | None
    multi_label: bool
    agnostic: bool
    max_det: int | None


def detect(
    head: HeadSpec, outputs: Outputs, image_wh: Any, settings: DetectSettings
) -> list[Detections]:
    if is_tensor(outputs.levels[0].stored):
        outputs = outputs._replace(levels=[_as_numpy_view(level) for level in outputs.levels])
    check_activation(head, outputs)
    n_images = len(outputs.levels[0].stored)
    found = []
    for image, size in enumerate(_image_sizes(image_wh, n_images)):
        boxes, score, class_id = _candidates(head, outputs, image, settings)
        placement = head.placement(size, outputs.input_wh, settings.letterbox) if size else None
        nms_boxes = boxes
        if head.flavour != "v5" and settings.overlap.beta is not None:
            # Darknet measures distances in fractions of the image, not in pixels.
            w, h = placement.content_wh if placement else outputs.input_wh
            nms_boxes = boxes * np.array([[h / w], [1]], dtype=boxes.dtype)
        group = np.zeros_like(class_id) if settings.agnostic else class_id
        kept = nms(nms_boxes, group, settings.overlap, settings.max_det)
        xyxy = boxes.reshape(4, -1).T.take(kept, axis=0)
        xyxy = placement.to_image(xyxy) if placement else xyxy
        found.append(Detections(xyxy, score[kept], class_id[kept]))
    return found


def _as_numpy_view(level: LevelOutput) -> LevelOutput:
    """A tensor that NumPy cannot view stays on its device. Only a small part is copied later."""
    tensor = level.stored
    has_view = tensor.is_cpu and tensor.dtype != namespace(tensor).bfloat16
    return level._replace(stored=to_numpy(tensor)) if has_view else level


def _candidates(
    head: HeadSpec, outputs: Outputs, image: int, settings: DetectSettings
) -> tuple[Floats, Floats, Ints]:
    """Corners (2, 2, n) in input pixels, scores and classes of all that pass, best first."""
    slot, fields = _likely_slots(outputs, image, settings.conf_thresh)
    # Without a candidate, any one slot shows whether the whole output is -inf.
    checked = fields if len(slot) else to_numpy(outputs.levels[0].stored[image, :, 0, :1])
    check_finite(checked, image)
    probabilities = activate(head, outputs, fields)
    scores = (probabilities[5:] * probabilities[OBJECTNESS]).T
    if settings.multi_label:
        passes = (scores > settings.conf_thresh).ravel().nonzero()[0]
        row, class_id = np.divmod(passes, head.classes)
    else:
        row = (scores.max(axis=1) > settings.conf_thresh).nonzero()[0]
        class_id = scores.argmax(axis=1)[row]
    score = scores[row, class_id]
    order = _best_first(score, V5_MAX_CANDIDATES if head.flavour == "v5" else None)

    table = None if outputs.decoded else slot_table(head, outputs.input_wh).take(slot, axis=1)
    boxes = np.array(corners(*boxes_px(head, outputs, fields, probabilities, table)))
    return boxes.take(row[order], axis=2), score[order], class_id[order]


def _likely_slots(outputs: Outputs, image: int, conf_thresh: float) -> tuple[Ints, Floats]:
    """Numbers and fields (5 + classes, n) of the slots whose objectness passes or is NaN.

    A score cannot exceed the objectness, so the other slots are never converted or decoded.
    """
    floor = conf_thresh * (1 - 1e-5)  # includes values that float32 may round above the threshold
    if not (outputs.activated or outputs.decoded):
        floor = math.log(max(floor, 1e-300) / (1 - floor))
    slots, rows, start = [], [], 0
    for level in outputs.levels:
        passes = level.slots_above(image, floor)
        slot = passes.ravel().nonzero()[0]
        anchor, cell = np.divmod(slot, passes.shape[1])
        rows.append(level.real(to_numpy(permute(level.stored, (0, 2, 3, 1))[image, anchor, cell])))
        slots.append(slot + start)
        start += passes.size
    return np.concatenate(slots), np.concatenate(rows).T


def _best_first(score: Floats, limit: int | None) -> Ints:
    if limit is None or len(score) <= limit:
        return (-score).argsort(kind="stable")
    best = np.sort(np.argpartition(score, -limit)[-limit:])
    return best[_best_first(score[best], None)]


def _image_sizes(image_wh: Any, n_images: int) -> list[tuple[int, int] | None]:
    if image_wh is None:
        return [None] * n_images
    sizes = image_wh if isinstance(image_wh, (list, tuple)) else to_numpy(image_wh).tolist()
    if not isinstance(sizes, (list, tuple)) or (sizes and np.isscalar(sizes[0])):
        sizes = [sizes] * n_images
    if len(sizes) != n_images:
        raise AnchorkitError(
            f"image_wh has {len(sizes)} sizes for {n_images} images; expected a (width, height) "
            "for each, or one for all"
        )
    return [size_wh(size, "image_wh") for size in sizes]
