"""Trainers' configs: read into a `Config`, and written back with new anchors."""

from anchorkit.configs.config import Config
from anchorkit.configs.edit import Edit, plan_edit
from anchorkit.configs.level import Level
from anchorkit.configs.reading import config_for_head, looks_like_config, read_config
from anchorkit.configs.saving import Written, apply_edit
from anchorkit.configs.trainer import Trainer
from anchorkit.detector.augmentation import Augmentation

__all__ = [
    "Augmentation",
    "Config",
    "Edit",
    "Level",
    "Trainer",
    "Written",
    "apply_edit",
    "config_for_head",
    "looks_like_config",
    "plan_edit",
    "read_config",
]
