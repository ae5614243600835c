"""The assigner of YOLOv5 and YOLOv7."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction

from anchorkit.detector.assigners.shape import ShapeAssigner, cell_at, in_cells
from anchorkit.geometry.arrays import Array, arange, namespace
from anchorkit.geometry.checks import number
from anchorkit.geometry.shapes import shape_ratio

V5_HYP = {
    "anchor_t": 4.0,
    "box": 0.05,
    "obj": 1.0,
    "cls": 0.5,
    "obj_pw": 1.0,
    "cls_pw": 1.0,
    "fl_gamma": 0.0,
    "label_smoothing": 0.0,
}
"""The settings for assignment and loss in YOLOv5's default hyp file."""


@dataclass(frozen=True)
class Ratio(ShapeAssigner):
    """YOLOv5's rule: every anchor whose sides are both within `anchor_t` times the box's.

    A side exactly `anchor_t` times the other does not match. A box may match no anchor.
    """

    averages_per_level = True

    anchor_t: float = V5_HYP["anchor_t"]
    _min_ratio: float = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "anchor_t", number("anchor_t", self.anchor_t, low=1))
        # Rounded once, like the ratio it is compared with: 1 / 2.9 in floats is not 10 / 29.
        object.__setattr__(self, "_min_ratio", float(1 / Fraction(str(self.anchor_t))))

    @property
    def description(self) -> str:
        return f"every anchor whose sides are within {self.anchor_t:g} times its own"

    @property
    def reach(self) -> float:
        return self.anchor_t

    def matches(self, box_wh_px: Array, anchor_wh_px: Array) -> Array:
        return shape_ratio(box_wh_px[..., None, :], anchor_wh_px) > self._min_ratio

    def cells(self, centre_xy: Array, grid_wh: Array) -> tuple[Array, Array]:
        """Five candidates: the centre's own cell, then those half a cell left, up, right and down.

        Usually three are used. A centre on a grid line uses the lower neighbour, and its own cell
        a second time.
        """
        xp = namespace(centre_xy)
        position, grid_wh = in_cells(centre_xy, grid_wh)
        own, lower, upper = cell_at(xp.stack([position, position - 0.5, position + 0.5]), grid_wh)
        is_x = arange(2, like=own) == 0
        is_y = ~is_x
        moved = [xp.where(axis, side, own) for side in (lower, upper) for axis in (is_x, is_y)]

        from_edge = xp.stack([position, grid_wh - position])
        near = (from_edge % 1 < 0.5) & (from_edge > 1)
        used = [near[side, ..., axis] for side in (0, 1) for axis in (0, 1)]
        return xp.stack([own, *moved]), xp.stack([xp.ones_like(used[0]), *used])
