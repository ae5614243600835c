"""Formulas on sizes and boxes. Each is written once, and all other packages use it."""
