"""The pipeline.config of the TensorFlow Object Detection API. Defaults are those of its protos."""

from anchorkit.configs.trainers.tensorflow.reader import read
from anchorkit.configs.trainers.tensorflow.writer import write

__all__ = ["read", "write"]
