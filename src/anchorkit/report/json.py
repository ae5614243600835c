"""Results as the objects that `--json` prints."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from anchorkit.configs import Config
    from anchorkit.datasets import Boxes, Summary
    from anchorkit.geometry.arrays import Floats
    from anchorkit.models import Model
    from anchorkit.report.fits import DatasetFit
    from anchorkit.tuning.evaluation import Evaluation
    from anchorkit.tuning.tuner import TuningResult

Payload: TypeAlias = dict[str, Any]


def dumps(payload: Payload) -> str:
    """Also takes arrays, paths and dataclasses, without their hidden and empty fields."""
    return json.dumps(payload, default=_plain, allow_nan=False)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in fields(value) if field.repr)
        return {key: item for key, item in items if item is not None}
    return str(value) if isinstance(value, Path) else value.tolist()


def fitted_payload(fitted: DatasetFit) -> Payload:
    fit = fitted.fit
    payload = {
        "anchors": fit.anchors,
        "mean_iou": fit.mean_iou,
        "method": fit.method,
        "objective": fit.objective,
        "score": fit.score,
        "shares": fit.shares,
        "anchor_iou": fit.anchor_iou,
        "fractions": fitted.fractions,
        "levels": _levels(fitted.levels.items()),
        "warnings": fitted.warnings,
        "input_size": fitted.input_size,
        "resize": fitted.resize,
        **dataset_payload(fitted.boxes),
    }
    if fitted.upper_bound is not None:
        payload["upper_bound"] = fitted.upper_bound
    if sweep := fitted.sweep:
        held_out = sweep.held_out_iou or [None] * len(sweep.fits)
        payload["sweep"] = [
            {"k": k, "anchors": each.anchors, "mean_iou": each.mean_iou, "held_out_iou": iou}
            for k, each, iou in zip(sweep.ks, sweep.fits, held_out, strict=True)
        ]
    return payload


def tuning_payload(result: TuningResult) -> Payload:
    config, boxes = result.config, result.boxes
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "expectation": result.expectation,
        "from_scratch": result.from_scratch,
        "levels": result.levels,
        **(result.planned or config).detector.anchors.settings,
        **({"lines": lines} if (lines := result.lines) else {}),
        "advice": result.advice,
        "evidence": result.evidence,
        "before": _evaluation(result.before),
        "after": result.after and _evaluation(result.after),
        "input_size": config.input_size,
        "resize": config.resize,
        **dataset_payload(boxes),
        "assumptions": (*boxes.assumptions, *config.assumptions),
        "problems": result.problems,
    }


def summary_payload(boxes: Boxes, summary: Summary) -> Payload:
    return {**asdict(summary), **dataset_payload(boxes)}


def config_payload(config: Config) -> Payload:
    return {
        "trainer": config.trainer.name,
        "flavour": config.head and config.head.flavour,
        "input_size": config.input_size,
        "resize": config.resize,
        "augmentation": str(config.detector.preprocessing.augmentation),
        "classes": config.classes,
        "levels": config.levels,
        **config.detector.anchors.settings,
        "assumptions": config.assumptions,
        "problems": config.problems,
    }


def model_payload(model: Model) -> Payload:
    head = model.head
    return {
        "format": model.format,
        "input_size": model.input_size,
        "classes": model.classes,
        "class_names": model.class_names,
        "strides": model.strides,
        "flavour": head and head.flavour,
        "reg_max": head and head.reg_max,
        "levels": _levels(zip(head.strides, head.level_anchors, strict=True) if head else ()),
        "nodes_to_exclude": model.nodes_to_exclude,
        "assumptions": model.assumptions,
        "problems": model.problems,
    }


def error_payload(error: Exception, message: str) -> Payload:
    return {"error": message, "type": type(error).__name__, "assumptions": (), "problems": ()}


def _evaluation(evaluation: Evaluation) -> Payload:
    levels = [_plain(level) for level in evaluation.levels]
    for level in levels:
        level["parked"] = level.pop("is_idle")
    return {
        "untrained": evaluation.untrained,
        "bpr": evaluation.bpr,
        "anchors_per_target": evaluation.anchors_per_target,
        "detectable_px": evaluation.detectable_px,
        "mean_iou": evaluation.mean_iou,
        "troubles": evaluation.troubles,
        "limits": evaluation.limits,
        "levels": levels,
        "breakdown": evaluation.breakdown,
    }


def dataset_payload(boxes: Boxes) -> Payload:
    return {
        "format": boxes.format,
        "images": boxes.n_images,
        "boxes": len(boxes),
        "assumptions": boxes.assumptions,
        "problems": boxes.problems,
    }


def _levels(levels: Iterable[tuple[int, Floats]]) -> list[Payload]:
    finest_first = sorted(levels, key=lambda level: level[0])
    return [{"stride": stride, "anchors": anchors} for stride, anchors in finest_first]
