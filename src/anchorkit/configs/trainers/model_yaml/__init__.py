"""The layers of a model YAML, the format that YOLOv5, YOLOv7 and Ultralytics share."""
