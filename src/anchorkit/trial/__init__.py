"""A dataset under a config: the boxes as its trainer sees them. `plan` and `check` start here."""
