"""Trained files: the anchors, strides and classes in a checkpoint or an ONNX export."""

from anchorkit.models.loader import looks_like_model, read_head, read_model
from anchorkit.models.model import Model

__all__ = ["Model", "looks_like_model", "read_head", "read_model"]
