"""What all readers of users' files agree on."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".mpo"),
    *(".ppm", ".pgm", ".gif", ".avif", ".jp2"),
)

MAX_VALUES = 200_000
"""Values in a YAML file or a config. An alias or a variable counts as all that it stands for."""
MAX_DEPTH = 64
"""Levels of nesting in a YAML file or a config."""
