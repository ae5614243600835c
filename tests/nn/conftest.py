from importlib.util import find_spec

# Without torch, each test module skips itself.
if find_spec("torch"):
    from layer_support_torch import device  # noqa: F401
