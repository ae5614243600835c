"""Anchors as text for other programs: files for boards, and lines to paste into a config."""
