"""Annotations in any format, read into one `Boxes`.

`reading` runs the steps. `discovery` finds the label files as `sources`, in the `trees` of folders
and `archives`. A module of `formats` turns their bytes into raw `rows`, with the help of `parsing`
and `fields`. Only `cleaning` decides what is repaired or dropped.
"""

import lazy_loader

# The names of __init__.pyi are imported on first use, so `--help` lists the formats without NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
