"""Box sizes in, anchors out. Reads no files."""

from anchorkit.fitting.bound import upper_bound
from anchorkit.fitting.fitter import Fit, Sweep, fit, sweep
from anchorkit.fitting.scoring import mean_iou, ratio_score

__all__ = ["Fit", "Sweep", "fit", "mean_iou", "ratio_score", "sweep", "upper_bound"]
