"""The input sizes that are weighed: those that suit the images, and that the model can take."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from anchorkit.configs import Config
from anchorkit.configs.options import whole_cells
from anchorkit.geometry.placement import resize_scale
from anchorkit.planning.accuracy import MAX_ENLARGING
from anchorkit.planning.scene import Scene

_MIN_SIDE_PX, _USUAL_MAX_SIDE_PX = 160, 1536
_SIDES_PX = (
    *range(32, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4097, 256),
)
# The stride of a backbone. A generator's coarser levels round their grids up, and need no more.
_BACKBONE_STRIDE = 32


def input_sizes(config: Config, scene: Scene) -> list[tuple[int, int]]:
    """The present size, and then the others."""
    others = _short_sides if config.resize == "short_side" else _long_sides
    found = [] if config.trainer.fixed_input else others(config, scene)
    return list(dict.fromkeys([config.input_size, *found]))


def long_side_px(config: Config, scene: Scene, input_wh: tuple[int, int]) -> int:
    """Of the input that the usual image makes. A short side's long limit is seldom reached."""
    if config.resize != "short_side":
        return max(input_wh)
    image_wh = np.array(scene.usual_image_wh, float)
    return round((image_wh * resize_scale(image_wh, input_wh, config.resize)).max())


def _long_sides(config: Config, scene: Scene) -> Iterator[tuple[int, int]]:
    """For each long side, the shapes that hold the usual image, and nine images in ten."""
    own_px, image_px = max(config.input_size), max(scene.usual_image_wh)
    tried_px = [s for s in (*_SIDES_PX, image_px) if _MIN_SIDE_PX <= s <= _limit_px(config, own_px)]
    sides_px = sorted({_whole(config, side) for side in (*tried_px, own_px)})
    shapes = {(scene.usual_image_wh[0] / image_px, scene.usual_image_wh[1] / image_px)}
    if config.trainer.square_input:
        shapes = {(1.0, 1.0)}
    elif config.resize == "letterbox":
        shape_wh = scene.image_wh / np.maximum(*scene.image_wh.T)[:, None]
        shapes.add((scene.quantile(shape_wh[:, 0], 0.9), scene.quantile(shape_wh[:, 1], 0.9)))
    for side_px in sides_px:
        if side_px <= max(MAX_ENLARGING * image_px, own_px) or side_px == sides_px[0]:
            for w, h in sorted(shapes):
                yield _whole(config, side_px * w), _whole(config, side_px * h)


def _short_sides(config: Config, scene: Scene) -> Iterator[tuple[int, int]]:
    """(long limit, short side), in the config's own proportion."""
    own_long, own_short = config.input_size
    own_px, image_px = long_side_px(config, scene, config.input_size), max(scene.usual_image_wh)
    longest_px = min(max(MAX_ENLARGING * image_px, own_px), _limit_px(config, own_px))
    native_px = own_short * image_px / own_px
    is_first = True
    for short in sorted({_whole(config, side) for side in (*_SIDES_PX, native_px)}):
        long = whole_cells(round(short * own_long / own_short), config.trainer.size_multiple)
        side_px = long_side_px(config, scene, (long, short))
        if side_px >= _MIN_SIDE_PX and (side_px <= longest_px or is_first):
            is_first = False
            yield long, short


def _limit_px(config: Config, own_px: int) -> int:
    """Models with a generator often start near the largest size that a YOLO is given."""
    return max(_USUAL_MAX_SIDE_PX, 2 * own_px) if config.generator else _USUAL_MAX_SIDE_PX


def _whole(config: Config, side_px: float) -> int:
    """Rounded up to whole cells, unless it is only a little over."""
    if config.generator:
        multiple = max(_BACKBONE_STRIDE, config.trainer.size_multiple)
    else:
        multiple = config.network.size_multiple if config.network else config.strides[-1]
    side_px = int(np.ceil(side_px / multiple - 0.15)) * multiple
    return whole_cells(max(side_px, config.trainer.min_input_px), multiple)
