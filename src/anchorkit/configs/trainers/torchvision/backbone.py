"""The strides of a live model's backbone, found by running it on a blank image."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from anchorkit.errors import ConfigError
from anchorkit.geometry.arrays import Ints

_QUICK_WH = (512, 128)


class Strides(NamedTuple):
    """`are_exact` if each level has ceil(side / stride) cells. Unpadded layers give fewer."""

    strides: tuple[int, ...]
    are_exact: bool


def backbone_strides(backbone: Any, input_wh: tuple[int, int], *, is_fixed: bool) -> Strides:
    """In the order of its feature maps. `is_fixed` says that it gets no other input."""
    if any(map(torch.nn.parameter.is_lazy, [*backbone.parameters(), *backbone.buffers()])):
        raise ConfigError("its backbone has lazy layers without weights; run the model once first")
    if not is_fixed:
        try:
            cells = _grids(backbone, _QUICK_WH)
        except ConfigError:
            pass  # It may need a larger image.
        else:
            strides = _QUICK_WH[0] // cells[:, 0]
            is_plain = (np.ceil(_QUICK_WH / strides[:, None]) == cells).all()
            if is_plain and cells[:, 0].min() > 1 and not (_QUICK_WH[0] % cells[:, 0]).any():
                return Strides(tuple(strides.tolist()), True)
    found = [_stride(input_wh, cells) for cells in _grids(backbone, input_wh)]
    return Strides(tuple(stride for stride, _ in found), all(is_exact for _, is_exact in found))


def _stride(input_wh: tuple[int, int], cells: Ints) -> tuple[int, bool]:
    """The stride whose grid is closest. Of several, a power of two, or else the smallest."""
    strides = np.arange(1, 2 * max(input_wh))
    errors = abs(np.ceil(input_wh / strides[:, None]) - cells).sum(axis=1)
    closest = strides[errors == errors.min()].tolist()
    return min(closest, key=lambda stride: stride.bit_count() > 1), not errors.min()


def _grids(backbone: Any, input_wh: tuple[int, int]) -> Ints:
    """(levels, 2) columns and rows."""
    # `forward` of the original module compiles nothing.
    backbone = getattr(backbone, "_orig_mod", backbone)
    weight = next(backbone.parameters(), torch.empty(0))
    width, height = input_wh
    with _left_as_it_was(backbone, weight.device):
        try:
            maps = backbone.forward(weight.new_zeros((1, _channels(backbone), height, width)))
            maps = maps.values() if isinstance(maps, Mapping) else [maps]
            return np.array([(each.shape[3], each.shape[2]) for each in maps])
        except Exception as error:
            raise ConfigError(
                f"its backbone gives no feature maps for a blank image of {width}x{height}, so "
                f"its strides are not known ({type(error).__name__}: {error})"
            ) from error


def _channels(backbone: Any) -> int:
    """Grey and multispectral models have another first convolution."""
    convolutions = (each for each in backbone.modules() if isinstance(each, torch.nn.Conv2d))
    return next((each.in_channels for each in convolutions), 3)


@contextmanager
def _left_as_it_was(module: Any, device: torch.device) -> Iterator[None]:
    """Evaluation mode. The buffers are saved because a quantiser's observers learn in any mode."""
    modes = {each: each.training for each in module.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    # Not `eval()`: users override it, to freeze layers for example.
    for each in modes:
        each.training = False
    try:
        with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode
        for buffer, saved in buffers:
            if not (buffer.is_meta or torch.equal(buffer, saved)):
                buffer.data = saved
