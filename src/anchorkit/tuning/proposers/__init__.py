"""The searches for new anchors: one for YOLO's lists, and one for generators."""
