"""Fits an object detector to a dataset: its input size, levels and anchors."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anchorkit.display import Displayable

if TYPE_CHECKING:
    from anchorkit.configs import Config, Edit, Trainer, Written, apply_edit, plan_edit, read_config
    from anchorkit.configs.network import Network
    from anchorkit.datasets import Boxes, read_boxes
    from anchorkit.detector import Detector, Generator, Level
    from anchorkit.detector.assigners.iou import AnchorLabels
    from anchorkit.errors import AnchorkitError, ConfigError, DatasetError, ModelError, Problem
    from anchorkit.evaluation import Scores, evaluate
    from anchorkit.export.tiles import TiledDataset, cut_tiles
    from anchorkit.fitting import Fit, Sweep, fit, mean_iou, ratio_score, sweep, upper_bound
    from anchorkit.geometry.tiles import Tiling
    from anchorkit.head import Detections, Head, Matches
    from anchorkit.inference.tiling import merge_tiles
    from anchorkit.models import Model, read_head, read_model
    from anchorkit.planning.planner import Plan, PlanOption, plan
    from anchorkit.report.page import save_plot, save_report
    from anchorkit.trial.limits import Recommendation
    from anchorkit.tuning.cross_validation import CrossValidation
    from anchorkit.tuning.evaluation import Evaluation
    from anchorkit.tuning.tuner import TuningResult, check, tune
    from anchorkit.tuning.wording import Expectation

__version__ = "0.1.0"

# Imported on first use, so that a program pays only for the part it calls.
_EXPORTS = {
    "configs": ["Config", "Edit", "Trainer", "Written", "apply_edit", "plan_edit", "read_config"],
    "configs.network": ["Network"],
    "datasets": ["Boxes", "read_boxes"],
    "detector": ["Detector", "Generator", "Level"],
    "detector.assigners.iou": ["AnchorLabels"],
    "errors": ["AnchorkitError", "ConfigError", "DatasetError", "ModelError", "Problem"],
    "evaluation": ["Scores", "evaluate"],
    "fitting": ["Fit", "Sweep", "fit", "mean_iou", "ratio_score", "sweep", "upper_bound"],
    "export.tiles": ["TiledDataset", "cut_tiles"],
    "geometry.tiles": ["Tiling"],
    "inference.tiling": ["merge_tiles"],
    "head": ["Detections", "Head", "Matches"],
    "models": ["Model", "read_head", "read_model"],
    "report.page": ["save_plot", "save_report"],
    "tuning.cross_validation": ["CrossValidation"],
    "tuning.evaluation": ["Evaluation"],
    "tuning.wording": ["Expectation"],
    "planning.planner": ["Plan", "PlanOption", "plan"],
    "trial.limits": ["Recommendation"],
    "tuning.tuner": ["TuningResult", "check", "tune"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}

# Written out, because type checkers read only a literal list.
__all__ = [
    "AnchorLabels",
    "AnchorkitError",
    "Boxes",
    "Config",
    "ConfigError",
    "CrossValidation",
    "DatasetError",
    "Detections",
    "Detector",
    "Edit",
    "Evaluation",
    "Expectation",
    "Fit",
    "Generator",
    "Head",
    "Level",
    "Matches",
    "Model",
    "ModelError",
    "Network",
    "Plan",
    "PlanOption",
    "Problem",
    "Recommendation",
    "Scores",
    "Sweep",
    "TiledDataset",
    "Tiling",
    "Trainer",
    "TuningResult",
    "Written",
    "apply_edit",
    "check",
    "cut_tiles",
    "evaluate",
    "fit",
    "mean_iou",
    "merge_tiles",
    "plan",
    "plan_edit",
    "ratio_score",
    "read_boxes",
    "read_config",
    "read_head",
    "read_model",
    "save_plot",
    "save_report",
    "sweep",
    "tune",
    "upper_bound",
]

Displayable.to_html = lambda result: import_module("anchorkit.report.page").fragment(result)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'anchorkit' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"anchorkit.{_HOME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
