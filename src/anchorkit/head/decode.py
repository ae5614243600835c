"""From a head's outputs to boxes and probabilities, and to each image's detections."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorkit.errors import AnchorkitError, require_choice
from anchorkit.geometry import arrays
from anchorkit.geometry.arrays import Array, Floats, Ints, is_tensor, namespace, permute, to_numpy
from anchorkit.geometry.boxes import corners
from anchorkit.geometry.placement import Placement, size_wh
from anchorkit.head.coding import Slots
from anchorkit.head.nms import Overlap, nms
from anchorkit.head.outputs import Level, Outputs, Part, check_activation, check_finite
from anchorkit.head.spec import Grid, HeadSpec, NmsKind, make_grid

_GREEDYNMS_BETA = 0.6


@dataclass(frozen=True, eq=False)
class Detections:
    """The n detections of one image, by falling confidence. `len()` gives n.

    Attributes:
        xyxy: (n, 4) corners in pixels.
        confidence: (n,) the class probability, times objectness if the head has that.
        class_id: (n,) counted from 0.

    Examples:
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
    multi_label: bool
    agnostic: bool
    max_det: int | None

    @classmethod
    def checked(
        cls,
        head: HeadSpec,
        conf_thresh: float | None,
        nms_thresh: float | None,
        multi_label: bool | None,
        max_det: int | Literal["stock"] | None,
        nms_kind: NmsKind | None = None,
        beta_nms: float = _GREEDYNMS_BETA,
        agnostic: bool = False,
    ) -> DetectSettings:
        """From the arguments of `Head.detect`, with the flavour's defaults."""
        stock = head.traits
        conf_thresh = stock.conf_thresh if conf_thresh is None else conf_thresh
        nms_thresh = stock.nms_thresh if nms_thresh is None else nms_thresh
        nms_kind = stock.nms_kind if nms_kind is None else nms_kind
        limit = stock.max_det if max_det == "stock" else max_det
        beta_nms = arrays.number("beta_nms", beta_nms)
        betas = {"default": None, "greedynms": _GREEDYNMS_BETA, "diounms": beta_nms}
        require_choice("nms_kind", nms_kind, betas)
        return cls(
            arrays.number("conf_thresh", conf_thresh, high=1),
            Overlap(arrays.number("nms_thresh", nms_thresh, high=1), betas[nms_kind]),
            stock.multi_label if multi_label is None else multi_label,
            agnostic,
            None if limit is None else arrays.whole_number("max_det", limit),
        )


@dataclass(eq=False, slots=True)
class Candidates:
    """The boxes of one image that pass the confidence threshold, best first, before NMS."""

    corners_px: Floats  # (2, 2, n) in the input, not clipped
    confidence: Floats
    class_id: Ints
    settings: DetectSettings
    placement: Placement | None
    is_final: bool  # the graph has chosen among them already
    x_scale: float  # NMS measures distances after scaling x by this

    def above(self, conf_thresh: float) -> Candidates:
        """Those whose confidence exceeds a higher threshold. They keep their indices."""
        n = np.count_nonzero(self.confidence > conf_thresh)
        parts = self.corners_px[..., :n], self.confidence[:n], self.class_id[:n]
        return Candidates(*parts, self.settings, self.placement, self.is_final, self.x_scale)

    def kept(self, nms_thresh: float | None = None, max_det: int | None = None) -> Ints:
        """Indices, rising, of those that NMS keeps. None means the value in `settings`."""
        limit = max_det or self.settings.max_det
        if self.is_final:
            return np.arange(len(self.confidence))[:limit]
        boxes, overlap = self.corners_px, self.settings.overlap
        if nms_thresh is not None:
            overlap = Overlap(nms_thresh, overlap.beta)
        if self.x_scale != 1:
            boxes = boxes * np.array([[self.x_scale], [1]], dtype=boxes.dtype)
        group = np.zeros_like(self.class_id) if self.settings.agnostic else self.class_id
        return nms(boxes, group, overlap, limit)

    def detections(self, index: Ints | slice = slice(None)) -> Detections:
        """Those at `index`, in pixels of the image if it is known."""
        xyxy = self.corners_px.reshape(4, -1).T[index]
        xyxy = self.placement.to_image(xyxy) if self.placement else xyxy
        return Detections(xyxy, self.confidence[index], self.class_id[index])


def decode(head: HeadSpec, outputs: Outputs) -> Array:
    xp = namespace(outputs.first.stored)
    if xp is np:  # looking at a tensor's values would stall its device, or an export
        check_activation(head, outputs)
    flat = []
    for level in outputs.levels:
        parts = [permute(part.real(part.stored), (1, 0, 2, 3)) for part in level.parts]
        joined = parts[0] if len(parts) == 1 else xp.concatenate(parts)
        flat.append(joined.reshape(*joined.shape[:2], joined.shape[2] * joined.shape[3]))
    fields = xp.concatenate(flat, 2)  # (fields, images, slots)
    box = _boxes_px(head, outputs, fields, (slice(None), None))
    return permute(xp.concatenate([*box, _probabilities(head, outputs, fields)]), (1, 2, 0))


def detect(
    head: HeadSpec,
    outputs: Outputs,
    image_wh: Any,
    letterbox: bool | None,
    settings: DetectSettings,
) -> list[Detections]:
    if is_tensor(outputs.first.stored):
        levels = [Level([*map(_as_view, parts)], _as_view(gate)) for parts, gate in outputs.levels]
        outputs = outputs._replace(levels=levels)
    check_activation(head, outputs)
    found = []
    for image, size in enumerate(_image_sizes(image_wh, outputs.n_images)):
        placement = head.placement(size, outputs.input_wh, letterbox) if size else None
        candidates = find_candidates(head, outputs, image, placement, settings)
        found.append(candidates.detections(candidates.kept()))
    return found


def find_candidates(
    head: HeadSpec,
    outputs: Outputs,
    image: int,
    placement: Placement | None,
    settings: DetectSettings,
) -> Candidates:
    slot, fields = _likely_slots(outputs, image, settings.conf_thresh)
    # Without a candidate, any one slot shows whether the whole output is -inf.
    checked = fields if len(slot) else outputs.levels[0].fields(image, 0, np.s_[:1]).T
    check_finite(checked, outputs.box_fields, image)
    scores = _probabilities(head, outputs, fields)
    scores = (scores[1:] * scores[0] if head.coding.has_objectness else scores).T
    if settings.multi_label:
        passes = (scores > settings.conf_thresh).ravel().nonzero()[0]
        row, class_id = np.divmod(passes, head.classes)
    else:
        class_id = scores.argmax(axis=1)
        row = (scores[np.arange(len(slot)), class_id] > settings.conf_thresh).nonzero()[0]
        class_id = class_id[row]
    score = scores[row, class_id]
    order = _best_first(score, head.traits.max_candidates)

    boxes = np.array(corners(*_boxes_px(head, outputs, fields, (slice(None), slot))))
    x_scale = 1.0
    if head.traits.nms_in_fractions and settings.overlap.beta is not None:
        w, h = placement.content_wh if placement else outputs.input_wh
        x_scale = h / w
    best = boxes.take(row[order], axis=2), score[order], class_id[order]
    return Candidates(*best, settings, placement, outputs.is_final, x_scale)


def _probabilities(head: HeadSpec, outputs: Outputs, fields: Array) -> Array:
    """Any objectness and the classes of `fields`, after the sigmoid or the softmax."""
    scores = fields[outputs.box_fields :]
    if outputs.is_final:
        classes = arrays.arange(head.classes, fields).reshape(-1, *[1] * (fields.ndim - 1))
        scores = (classes == scores[1].round()) * scores[0]
    if outputs.activated or outputs.decoded:
        return arrays.clip(scores, 0.0, 1.0)
    if head.softmax:
        parts = [arrays.sigmoid(scores[:1]), arrays.softmax(scores[1:])]
        return namespace(fields).concatenate(parts)
    return arrays.sigmoid(scores)


def _boxes_px(head: HeadSpec, outputs: Outputs, fields: Array, index: Any) -> tuple[Array, Array]:
    """Centres and sizes (2, ...) in input pixels. `index` finds their slots in the grid's table."""
    box = fields[: outputs.box_fields]
    if outputs.is_fractions:
        input_px = arrays.constant(outputs.input_wh * 2, "float32", fields)
        box = box * input_px.reshape(4, *[1] * (fields.ndim - 1))
    if outputs.is_final:
        return (box[:2] + box[2:]) * 0.5, box[2:] - box[:2]
    if outputs.decoded:
        return box[:2], box[2:]
    input_wh = outputs.input_wh
    grid = make_grid(head, input_wh, fields) if is_tensor(fields) else _numpy_grid(head, input_wh)
    slots = Slots.from_table(grid.slot_table[index])
    return head.coding.boxes(box, slots, outputs.activated)


@lru_cache(maxsize=16)
def _numpy_grid(head: HeadSpec, input_wh: tuple[int, int]) -> Grid:
    return make_grid(head, input_wh, like=np.empty(0))


def _as_view(part: Part) -> Part:
    """A tensor that NumPy cannot view stays on its device. Only a small part is copied later."""
    tensor = part.stored
    has_view = tensor.is_cpu and tensor.dtype != namespace(tensor).bfloat16
    return part._replace(stored=to_numpy(tensor)) if has_view else part


def _likely_slots(outputs: Outputs, image: int, conf_thresh: float) -> tuple[Ints, Floats]:
    """Numbers and fields (fields, n) of the slots whose gate passes. No others are decoded."""
    floor = conf_thresh * (1 - 1e-5)  # includes values that float32 may round above the threshold
    if not (outputs.activated or outputs.decoded):
        floor = math.log(max(floor, 1e-300) / (1 - floor))
    slots, rows, start = [], [], 0
    for level in outputs.levels:
        passes = level.gate.slots_above(image, floor)
        slot = passes.ravel().nonzero()[0]
        anchor, cell = np.divmod(slot, passes.shape[1])
        rows.append(level.fields(image, anchor, cell))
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
