"""DatasetFit anchors as lines for a trainer's config, each with the settings that it assumes."""

from __future__ import annotations

from anchorkit.detector.anchors import consecutive_masks, pairs
from anchorkit.export.wording import input_words
from anchorkit.tuning.dataset_fit import DatasetFit


def darknet_lines(fitted: DatasetFit) -> str:
    width, height = fitted.input_size
    anchors = fitted.fit.anchors
    settings = {
        "letterbox": "letter_box=1",
        "stretch": "letter_box=0",
        "none": "and images cut to that size beforehand",
    }
    lines = [
        f"# [net] needs width={width} height={height} {settings[fitted.resize]}",
        f"anchors = {pairs(anchors, between=',  ')}",
        f"num = {len(anchors)}",
    ]
    for stride, mask in zip(fitted.levels, consecutive_masks(fitted.counts), strict=True):
        indices = ",".join(map(str, mask))
        lines.append(
            f"# stride {stride}: mask={indices}, and filters={len(mask)}*(classes+5) before it"
        )
    if len(fitted.levels) == 1:
        cells = pairs((anchors / stride).round(5), between=",  ")
        lines.append(f"# YOLOv2's [region] counts in cells instead: {cells}")
    return "\n".join(lines)


def yolov5_lines(fitted: DatasetFit) -> str:
    if len(set(fitted.counts)) > 1:
        return f"# needs equal levels: choose a k that is a multiple of {len(fitted.counts)}"
    needs = f"--imgsz {max(fitted.input_size)}"
    if fitted.resize != "letterbox" or len(set(fitted.input_size)) > 1:
        needs += f" and {input_words(fitted.input_size, fitted.resize)} beforehand"
    else:
        needs += " (letterbox)"
    rows = [
        f"  - [{pairs(level, between=', ')}]  # stride {stride}"
        for stride, level in fitted.levels.items()
    ]
    return "\n".join([f"# needs {needs}", "anchors:", *rows])
