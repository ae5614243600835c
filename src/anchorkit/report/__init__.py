"""Results as text, JSON, plots and pages. Computes nothing.

A result first becomes a list of `blocks`, which `terminal` prints and `html` turns into HTML.
"""
