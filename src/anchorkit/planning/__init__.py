"""`plan`: the input size, shape, levels and tiles that a dataset needs.

`variants` lists the variants of a model, `accuracy` estimates what each keeps, and `planner`
chooses among them. `check` and `tune` take their advice on size and levels from the same code.
"""
