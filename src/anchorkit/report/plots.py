"""The plots and thumbnails. They hold numbers only, so no user's text depends on a font."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageDraw

from anchorkit.datasets import Boxes
from anchorkit.errors import AnchorkitError
from anchorkit.fitting import Sweep
from anchorkit.fitting.sizes import Sizes
from anchorkit.geometry.arrays import Floats
from anchorkit.inference.images import Frame

Groups: TypeAlias = Sequence[tuple[str, Floats]]
"""For each level, its label and its (A, 2) anchors. An idle level has none."""

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_INK, GREY = "#1f2933", "#8a94a0"
WIDTH_IN = 4.8
_CREATOR = "anchorkit plot"

_SIDE_PX = 128
_CONTEXT = 1.6
_MIN_CROP_PX = 32


def density(sizes: Sizes, groups: Groups, old_groups: Groups = (), unit: str = "") -> Figure:
    """The boxes on log axes, with the anchors over them; `old_groups` as rings."""
    figure = Figure(figsize=(WIDTH_IN, 1.05 * WIDTH_IN))
    axes = new_axes(figure, (0.14, 0.1, 0.83, 0.83 / 1.05), f"width{unit}", f"height{unit}")
    # On logarithms with labels of our own: matplotlib's log axes take several times as long.
    log_w, log_h = log_sides = np.log10(sizes.wh.T)
    shown = np.vstack([log_sides.T, *(np.log10(wh) for _, wh in (*groups, *old_groups))])
    low, high = shown.min() - 0.08, shown.max() + 0.08
    if len(sizes) < 300:
        axes.scatter(log_w, log_h, s=16, color=GREY, alpha=0.7, linewidths=0, label="boxes")
    else:
        edges = np.linspace(low, high, int(np.clip(np.sqrt(len(sizes)), 36, 64)) + 1)
        counts, *_ = np.histogram2d(log_h, log_w, [edges, edges], weights=sizes.weights)
        greys = ListedColormap(colormaps["Greys"](np.linspace(0.1, 0.72, 64)))
        axes.imshow(
            np.where(counts > 0, counts, np.nan),
            greys,
            PowerNorm(0.5),
            aspect="auto",
            interpolation="none",
            origin="lower",
            extent=(low, high, low, high),
        )
    for i, (_, wh) in enumerate(old_groups):
        x, y = np.log10(wh).T
        axes.scatter(x, y, s=55, facecolors="none", edgecolors=_colour(i), lw=1.5)
    for i, (label, wh) in enumerate(groups):
        x, y = np.log10(wh).T
        axes.scatter(x, y, s=75, color=_colour(i), edgecolors="white", label=label)
    if old_groups:
        axes.scatter([], [], s=55, facecolors="none", edgecolors=_INK, lw=1.5, label="old anchors")
    ticks = log_ticks(low, high)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_ticks(np.log10(ticks), [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(low, high), ylim=(low, high))
    if not groups:
        return figure
    # Above the axes, since boxes can lie anywhere within them.
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(-0.03, 1),
        ncols=4 if all(len(wh) for _, wh in groups) else 3,
        frameon=False,
        fontsize=9,
        handletextpad=0.1,
        columnspacing=0.3,
    )
    return figure


def to_scale(panels: Mapping[str, Groups]) -> Figure:
    """Each panel's anchors about one centre, all panels at one scale."""
    side = max(wh.max(initial=0) for groups in panels.values() for _, wh in groups)
    figure = Figure(figsize=(WIDTH_IN, 3))
    for column, (title, groups) in enumerate(panels.items()):
        axes = figure.add_axes((column / len(panels), 0.09, 1 / len(panels), 0.82))
        for i, (_, anchor_wh) in enumerate(groups):
            for w, h in anchor_wh:
                axes.add_patch(Rectangle((-w / 2, -h / 2), w, h, fill=False, ec=_colour(i), lw=1.2))
        bar = log_ticks(np.log10(side) - 1, np.log10(side) - 0.2)[-1]
        axes.plot([-bar / 2, bar / 2], [-0.55 * side] * 2, color=_INK, lw=1.5)
        axes.text(0, -0.58 * side, f"{bar:g} px", ha="center", va="top", color=_INK, fontsize=9)
        axes.text(0, 0.56 * side, title, ha="center", color=_INK, fontsize=11)
        axes.set(xlim=(-0.56 * side, 0.56 * side), ylim=(-0.56 * side, 0.54 * side), aspect=1)
        axes.set_axis_off()
    return figure


def iou_spread(series: Mapping[str, Floats]) -> Figure:
    """Histograms of the boxes' best IoU; the last is the one to look at."""
    figure = Figure(figsize=(WIDTH_IN, 2.6))
    axes = new_axes(figure, (0.14, 0.19, 0.83, 0.77), "IoU with the best anchor", "% of the boxes")
    for (label, iou), colour in zip(
        series.items(), (GREY, COLOURS[0])[-len(series) :], strict=True
    ):
        counts, edges = np.histogram(iou, 40, (0, 1))
        axes.stairs(100 * counts / len(iou), edges, fill=True, color=colour, alpha=0.6, label=label)
    axes.set_xlim(0, 1)
    if len(series) > 1:
        axes.legend(loc="upper left", frameon=False, fontsize=9)
    return figure


def curve(sweep: Sweep) -> Figure:
    figure = Figure(figsize=(WIDTH_IN, 3))
    axes = new_axes(figure, (0.15, 0.16, 0.82, 0.8), "number of anchors", "mean IoU")
    axes.plot(sweep.ks, [fit.mean_iou for fit in sweep.fits], "o-", color=GREY, label="fitted")
    if sweep.held_out_iou:
        axes.plot(sweep.ks, sweep.held_out_iou, "o-", color=COLOURS[0], label="held out")
    axes.axvline(len(sweep.enough.anchors), color=_INK, lw=1, ls=":")
    axes.locator_params("x", integer=True)
    axes.legend(loc="upper left", frameon=False, fontsize=9)
    return figure


def encoded(figure: Figure, kind: str = "svg") -> bytes:
    """The figure as a "png" or "svg" file."""
    file = BytesIO()
    figure.savefig(file, format=kind, dpi=200, facecolor="white", metadata={"Creator": _CREATOR})
    return file.getvalue()


def is_plot(path: Path) -> bool:
    """Whether `encoded` made this file. Both formats name their creator near the start."""
    with path.open("rb") as file:
        return _CREATOR.encode() in file.read(2048)


def new_axes(figure: Figure, place: tuple[float, float, float, float], x: str, y: str) -> Axes:
    axes = figure.add_axes(place, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=_INK, labelsize=9)
    return axes


def _colour(level: int) -> str:
    return COLOURS[level % len(COLOURS)]


def log_ticks(low: float, high: float) -> list[float]:
    """Round numbers between 10**low and 10**high, at most nine."""
    for steps in (1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,):
        ticks = [s * 10.0**e for e in range(int(np.floor(low)), int(high) + 1) for s in steps]
        ticks = [tick for tick in ticks if low <= np.log10(tick) <= high]
        if len(ticks) <= 9:
            break
    return ticks[:: 1 + len(ticks) // 10]


def thumbnail(boxes: Boxes, row: int, content: bytes | None = None) -> bytes | None:
    """A JPEG of one box, outlined, with what is round it. None if its image cannot be opened."""
    stored = content or boxes.image_path(int(boxes.image_index[row])) or b""
    try:
        image = Frame("", lambda: stored).pixels
    except AnchorkitError:
        return None
    centre_xy, wh = np.split(boxes.cxcywh_at(image.size, "stretch")[row], 2)
    half_px = max(_CONTEXT * wh.max(), _MIN_CROP_PX) / 2
    corners = (*(centre_xy - half_px), *(centre_xy + half_px))
    crop = image.transform((_SIDE_PX, _SIDE_PX), Image.Transform.EXTENT, corners, fillcolor="white")
    offset = wh / half_px * _SIDE_PX / 4 + 1
    ImageDraw.Draw(crop).rectangle(
        [*(_SIDE_PX / 2 - offset), *(_SIDE_PX / 2 + offset)], outline="red"
    )
    file = BytesIO()
    crop.save(file, "JPEG", quality=85)
    return file.getvalue()
