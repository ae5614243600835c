"""Runs trained models on images, and compares them with configs."""

from anchorkit.inference.decoder import compare
from anchorkit.inference.running import DetectionRun, ImageDetections, detect_files

__all__ = ["DetectionRun", "ImageDetections", "compare", "detect_files"]
