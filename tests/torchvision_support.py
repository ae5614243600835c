"""Runs the lines of a config in the real torchvision, and compares the model with the config."""

import numpy as np
import torch


def changed(config, *, recounted=False):
    """With smaller anchors. `recounted` also leaves out a ratio, or adds one to a single one."""
    values = []
    for kind, old, _ in config.generator.tunable():
        new = old * 0.61 if kind == "size" else old * 1.2
        if recounted and kind == "ratio":
            new = new[..., :-1] if new.shape[-1] > 1 else np.append(new, 3.5)
        values.append(new.round(3))
    return config.with_levels(config.generator.with_values(values).levels)


def pasted(config, model=None, from_scratch=False):
    names = {"model": model}
    exec(config.origin.lines(config.detector, config.classes, from_scratch), names)
    return names["model"]


def assert_trains_with_the_anchors_of(config, model, channels=3):
    """One step, on the highest class."""
    torch.manual_seed(0)
    owner, seen = getattr(model, "rpn", model), []
    owner.anchor_generator.register_forward_hook(
        lambda _, args, out: seen.append((args[0], out[0]))
    )
    if hasattr(model, "roi_heads"):
        model.roi_heads.fg_bg_sampler.batch_size_per_image = 4
    target = {
        "boxes": torch.tensor([[10.0, 12, 50, 40]]),
        "labels": torch.tensor([config.classes or 1]),
        "masks": torch.ones(1, 60, 90, dtype=torch.uint8),
        "keypoints": torch.tensor([20.0, 20, 1]).repeat(1, 17, 1),
    }
    # A frozen backbone saves most of the time. Batch norm cannot train on one image.
    model.train().backbone.eval().requires_grad_(False)
    owner.head.eval()
    loss = sum(model([torch.rand(channels, 60, 90)], [target]).values())
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    assert loss.isfinite() and all(p.grad is not None for p in owner.head.parameters())

    ((images, anchors),) = seen
    ours = config.assign([], input_size=images.tensors.shape[:1:-1]).anchors_xyxy
    np.testing.assert_allclose(anchors, ours, atol=0.005, rtol=0)
