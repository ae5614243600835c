"""Fits an object detector to a dataset: its input size, levels and anchors."""

from importlib import import_module

import lazy_loader

from anchorkit.display import Displayable

__version__ = "0.2.0"

# The names of __init__.pyi are imported on first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

Displayable.to_html = lambda result: import_module("anchorkit.report.page").fragment(result)
