"""ONNX exports. Needs the `onnx` extra."""
