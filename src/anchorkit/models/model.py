"""What a trained file says about its detector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from anchorkit.detector.anchors import consecutive_masks
from anchorkit.detector.assigners.region import REG_MAX
from anchorkit.errors import AnchorkitError, ModelError, Problem
from anchorkit.geometry.arrays import Floats
from anchorkit.head import Flavour, Head

ModelFormat: TypeAlias = Literal["checkpoint", "state_dict", "torchscript", "onnx", "outputs"]

MAX_CLASSES = 100_000
MAX_NAME_LENGTH = 200
ANCHOR_FREE = (
    "Anchor-free detectors are read only from Ultralytics' checkpoints, and from ONNX exports of "
    "those and of YOLOX"
)
CLASSIFIER = "this model is a classifier: it gives scores for the whole image, and no boxes"

_FLOAT16_STEP = 2.0**-10
_MAX_SCORE_STEP = 0.05  # 8 bits of their own give scores a step of 0.004


@dataclass(frozen=True, kw_only=True)
class Model:
    """What a trained file says about its detector. It holds no weights.

    Attributes:
        path: The file that was read.
        format: `"checkpoint"`, `"state_dict"`, `"torchscript"`, `"onnx"` or `"outputs"`.
        head: None if it needs anchors that the file lacks, as in a graph cut at the convolutions.
            A problem with the code `no_anchors` then says why.
        strides: Finest first.
        classes: The number of classes. None if the file does not say.
        class_names: One for each class, or empty.
        input_size: (w, h) of an export's input, or of a checkpoint's training. None if it is
            dynamic or not recorded.
        problems: What is unusual or wrong in the file.
        assumptions: A sentence for each thing that the file does not say.
        final_rows: The number of final detections that an export gives. None if it leaves the
            choice among its boxes to NMS.
        nodes_to_exclude: With the problem `coarse_scores`, the nodes to leave in float.
        layer: The class of an anchor-free detection layer, such as `Detect` or `OBB`, if known.
        yaml: A checkpoint's model YAML, written as JSON. Empty if the file holds none.
        train_args: The settings of its training run that change the size or number of boxes.
    """

    path: Path
    format: ModelFormat
    head: Head | None
    strides: tuple[int, ...]
    classes: int | None
    class_names: tuple[str, ...] = ()
    input_size: tuple[int, int] | None = None
    problems: tuple[Problem, ...] = ()
    assumptions: tuple[str, ...] = ()
    final_rows: int | None = None
    nodes_to_exclude: tuple[str, ...] = ()
    layer: str = ""
    yaml: str = field(default="", repr=False)
    train_args: Mapping[str, float | list[float]] = field(default_factory=dict, hash=False)

    def require_head(self) -> Head:
        """The model's head, for callers that cannot work without one.

        Returns:
            `head`.

        Raises:
            ModelError: If the file holds no anchors. The message says why.
        """
        if self.head is None:
            causes = (p for p in self.problems if p.code in ("no_anchors", "coarse_scores"))
            raise ModelError(" ".join(map(str, causes)))
        return self.head


@contextmanager
def errors_about(path: Path) -> Iterator[None]:
    """Turns any error about the input into a ModelError whose message starts with `path`."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from None
    except AnchorkitError as error:
        raise ModelError(f"{path}: {error}") from None


def model_of(head: Head, path: Path, format: ModelFormat = "checkpoint", **known: Any) -> Model:
    known |= {"strides": tuple(sorted(head.strides)), "classes": head.classes}
    return Model(path=path, format=format, head=head, **known)


def split_head(
    channels_by_stride: Mapping[int, Sequence[int]], classes: int | None = None, is_v8: bool = False
) -> Head | None:
    """The anchor-free head whose levels end in several tensors of these channels, if any.

    Without `classes`, the box's tensor is taken to come before the classes', as exporters have it.
    """
    # The prototypes of masks are alone at their stride.
    levels = {stride: own for stride, own in channels_by_stride.items() if len(own) > 1}
    channels = list(levels[min(levels)])
    if any(sorted(own) != sorted(channels) for own in levels.values()):
        return None
    if not is_v8 and len(channels) == 3 and {1, 4} <= set(channels):
        return Head("yolox", strides=sorted(levels), classes=sum(channels) - 5)
    if classes in channels:
        channels.remove(classes)
    boxes = [n for n in channels if n in (4, 4 * REG_MAX)] or [n for n in channels if not n % 4]
    if boxes:
        channels.remove(boxes[0])
        if classes := classes or next(iter(channels), None):
            return Head("v8", strides=sorted(levels), classes=classes, reg_max=boxes[0] // 4)
    return None


def coarse_scores(path: Path, step: float, fix: str) -> tuple[Problem, ...]:
    """A problem if scores are quantised with this step."""
    if step <= _MAX_SCORE_STEP:
        return ()
    message = (
        f"scores from 0 to 1 share one integer scale with the coordinates, whose step is "
        f"{step:.3g}, so {'most' if step > 0.5 else 'weak'} detections are lost. {fix}"
    )
    return (Problem("coarse_scores", message, str(path)),)


def head_from_levels(
    flavour: Flavour, anchors_px: Sequence[Floats], strides: Sequence[int], **options: Any
) -> Head:
    """From an (A, 2) array for each stride."""
    masks = consecutive_masks([len(level) for level in anchors_px])
    anchors = np.concatenate(anchors_px)
    return Head(flavour, anchors=anchors, strides=strides, masks=masks, **options)


def check_has_anchors(head: Head) -> None:
    """Raises if the head only scales its boxes by the stride, as anchor-free heads do."""
    cells = [np.full((1, 2), stride) for stride in head.strides]
    if all(map(same_anchors, head.level_anchors, cells)):
        raise ModelError(f"it predicts one box per cell, in units of the stride. {ANCHOR_FREE}")


def same_anchors(first: Floats, second: Floats) -> bool:
    """Whether two arrays are equal, apart from rounding to float16, which trainers save in."""
    return first.shape == second.shape and np.allclose(first, second, rtol=_FLOAT16_STEP, atol=0)


def anchors_text(anchors: Floats) -> str:
    """Pairs (..., 2) as they are written in messages: `10,13 16.5,30`."""
    return " ".join(f"{w:.5g},{h:.5g}" for w, h in anchors.reshape(-1, 2))


def listed_names(names: object) -> tuple[str, ...]:
    """From a trainer's list of class names, or its dict by class id. Empty for anything else."""
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    if not isinstance(names, (list, tuple)) or len(names) > MAX_CLASSES:
        return ()
    # YAML makes numbers of names such as 0 and 2.5.
    if not all(isinstance(name, str) or is_number(name) for name in names):
        return ()
    return tuple(str(name)[:MAX_NAME_LENGTH] for name in names)


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 2**63


def extra_outputs(path: Path, n_fields: int, classes: int) -> tuple[Problem, ...]:
    """A problem if a slot holds more than a box, objectness and the classes."""
    if n_fields == 5 + classes:
        return ()
    message = (
        f"each slot has {n_fields} values, not 5 + {classes}, as with masks or keypoints; the "
        "anchors are right, but anchorkit cannot decode such outputs"
    )
    return (Problem("extra_outputs", message, str(path)),)


def rotated_boxes(path: Path, layer: str) -> tuple[Problem, ...]:
    """A problem if the detection layer is one of Ultralytics' that also predict an angle."""
    message = (
        "its boxes are rotated; its levels are right, but anchorkit decodes only upright boxes"
    )
    return (Problem("extra_outputs", message, str(path)),) if "OBB" in layer else ()


def head_outputs(ranks: list[int]) -> list[int]:
    """Which outputs, given the number of axes of each, make up the head.

    Exports often give the raw levels beside the decoded rows, and YOLOv7's larger models give the
    inputs of their auxiliary heads too.
    """
    for rank in (3, 5):
        if rank in ranks:
            return [index for index, found in enumerate(ranks) if found == rank]
    return list(range(len(ranks)))
