"""`plan`: the input size, shape, levels and tiles that a dataset needs.

`accuracy` estimates what a box scores, `variants` lists and weighs the ways to run a model, and
`selection` chooses among them. `check` and `tune` take their advice from the same code.
"""
