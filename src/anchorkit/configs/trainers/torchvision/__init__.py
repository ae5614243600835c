"""torchvision's detection models. They have no file: a builder's name or a live model is read."""
