"""Trainers' configs: read into a `Config`, and written back with new anchors."""

from anchorkit.configs.config import Config
from anchorkit.configs.edit import Edit, Written, apply_edit, plan_edit
from anchorkit.configs.network import Network
from anchorkit.configs.read import ConfigLike, looks_like_config, names_builder, read_config
from anchorkit.configs.trainer import Trainer
from anchorkit.detector import Level

__all__ = [
    "Config",
    "ConfigLike",
    "Edit",
    "Level",
    "Network",
    "Trainer",
    "Written",
    "apply_edit",
    "looks_like_config",
    "names_builder",
    "plan_edit",
    "read_config",
]
