"""Sizes in words, for reports."""

from __future__ import annotations

from anchorkit.detector.anchors import pairs


def input_words(input_wh: tuple[int, int], resize: str) -> str:
    size = pairs([input_wh], "x")
    return {
        "letterbox": f"images letterboxed into {size}",
        "stretch": f"images stretched to {size}",
        "short_side": f"images resized to a short side of {min(input_wh)} and a long side of at "
        f"most {max(input_wh)}",
        "none": f"images not resized (resize none) for a {size} input",
    }[resize]
