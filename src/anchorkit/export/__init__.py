"""Anchors as text for other programs: files for boards, and lines to paste into a config."""

from anchorkit.export.board_formats import export_anchors

__all__ = ["export_anchors"]
