"""Scores trained models on a dataset, and says why they miss."""

from anchorkit.evaluation.advice import Difference
from anchorkit.evaluation.runs import Run, measure, read_truth
from anchorkit.evaluation.scores import Group, Scores, evaluate
from anchorkit.evaluation.scoring import margin

__all__ = ["Difference", "Group", "Run", "Scores", "evaluate", "margin", "measure", "read_truth"]
