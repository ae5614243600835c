"""The YOLO loss for PyTorch. Needs the `torch` extra."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("anchorkit.nn needs the extra `torch`: pip install torch")

from anchorkit.nn.loss import Loss, YoloLoss

__all__ = ["Loss", "YoloLoss"]
