"""`check` and `tune`: evaluate variants of a detector on a sample of a dataset's boxes.

`sampling` draws boxes as the trainer sees them, and `metrics` measures a detector on them.
`proposers` make new anchors, `cross_validation` compares old and new, and `decision` decides.
"""
