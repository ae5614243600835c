"""`check` and `tune`: evaluate variants of a detector on a sample of a dataset's boxes.

`metrics` measures a detector on the sample. `choice` repairs the config, searches for new anchors
and decides, with `kinds` for all that depends on the kind of anchors. `wording` says the outcome.
"""
