"""Sizes and anchors in words: for reports, and as lines to paste into a trainer's config."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anchorkit.detector.anchors import consecutive_masks, pairs

if TYPE_CHECKING:
    from anchorkit.tuning.dataset_fit import DatasetFit


def number(value: float) -> str:
    """Every digit that the value has, and no more."""
    return f"{value:.12g}"


def input_words(input_wh: tuple[int, int], resize: str) -> str:
    size = pairs([input_wh], "x")
    return {
        "letterbox": f"images letterboxed into {size}",
        "stretch": f"images stretched to {size}",
        "short_side": f"images resized to a short side of {min(input_wh)} and a long side of at "
        f"most {max(input_wh)}",
        "none": f"images not resized (resize none) for a {size} input",
    }[resize]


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
