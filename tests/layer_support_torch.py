"""Running the loss on each device, and by each of its routes."""

import numpy as np
import pytest
import torch

from anchorkit.nn import batch, darknet, v5

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", "cpu-fixed-shapes", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """With fixed shapes, the CPU runs the very operations that a GPU runs."""
    if request.param == "cpu-fixed-shapes":
        fix_shapes(monkeypatch)
    return request.param.partition("-")[0]


def fix_shapes(monkeypatch):
    for module in batch, darknet, v5:
        monkeypatch.setattr(module, "is_eager_cpu", lambda tensor: False)


def leaves(arrays, device="cpu", dtype=torch.float32):
    return [torch.tensor(raw, device=device, dtype=dtype, requires_grad=True) for raw in arrays]


def evaluate(criterion, outputs, targets, **options):
    """The loss's five numbers and each output's gradient, in NumPy."""
    loss = criterion(outputs, targets, **options)
    grads = torch.autograd.grad(loss.total, outputs)
    return np.array([part.item() for part in loss]), [grad.float().cpu().numpy() for grad in grads]


def assert_same_gradients(got, want, rtol=1e-4):
    for got_level, want_level in zip(got, want, strict=True):
        atol = rtol / 10 * np.abs(want_level).max()
        np.testing.assert_allclose(got_level, want_level, rtol=rtol, atol=atol)


def assert_golden_loss(criterion, case, device):
    options = {} if case.seen is None else {"seen": case.seen}
    targets = torch.tensor(case["targets"], device=device)
    numbers, grads = evaluate(criterion, leaves(case.raw, device), targets, **options)
    np.testing.assert_allclose(numbers[:4], [case["loss"], *case["loss_parts"]], 1e-5, 1e-6)
    assert_same_gradients(grads, case.per_level("grad"))
