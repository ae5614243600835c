"""`plan`: the input size, shape, levels and tiles that a dataset needs.

`options` lists the variants of a model, `accuracy` estimates what each keeps, and `selection`
chooses among them. `check` and `tune` take their advice on size and levels from the same code.
"""
