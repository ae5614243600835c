"""Results as text, JSON, plots and pages. Computes nothing.

A result first becomes a list of `blocks`, which `terminal` prints and `page` turns into HTML.
"""
