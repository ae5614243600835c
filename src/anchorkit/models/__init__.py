"""Trained files: the anchors, strides and classes in a checkpoint or an ONNX export."""

from anchorkit.models.loader import looks_like_model, read_head, read_model, read_trained
from anchorkit.models.model import AnchorFreeCheckpoint, Model

__all__ = [
    "AnchorFreeCheckpoint",
    "Model",
    "looks_like_model",
    "read_head",
    "read_model",
    "read_trained",
]
