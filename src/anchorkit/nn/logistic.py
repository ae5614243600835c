"""Cross-entropy on logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from anchorkit.nn import cpu


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Element by element. Labels are constants to the gradient, and may lie outside 0 to 1."""
    return _CrossEntropy.apply(logits, labels)  # type: ignore[no-untyped-call]


def smoothed(labels: Tensor, eps: float) -> Tensor:
    return labels * (1 - eps) + eps / 2 if eps else labels


class _CrossEntropy(torch.autograd.Function):
    """log(1 + exp(t)) - y * t, with its derivative written out to save passes over memory.

    torch's own subtracts two numbers the size of the logit. In float32 that rounds away the small
    losses of background slots, which make up most of a trained model's loss.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        out = cpu.large_buffer(logits, logits.shape)
        loss = softplus(logits, out=out)  # type: ignore[call-arg]
        return loss.addcmul_(labels, logits, value=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        out = cpu.large_buffer(logits, logits.shape)
        return torch.sigmoid(logits, out=out).sub_(labels).mul_(grad), None
