"""Scores trained models on a dataset, and says why they miss."""

from anchorkit.evaluation.advice import Difference, Trial
from anchorkit.evaluation.runs import Run, measure, read_truth
from anchorkit.evaluation.scores import ClassScore, Scores, SizeScore, evaluate
from anchorkit.evaluation.scoring import margin

__all__ = [
    "ClassScore",
    "Difference",
    "Run",
    "Scores",
    "SizeScore",
    "Trial",
    "evaluate",
    "margin",
    "measure",
    "read_truth",
]
