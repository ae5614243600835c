"""The options that the user gives with a config file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from anchorkit.detector import Preprocessing
from anchorkit.errors import ConfigError, argument, require_choice, require_type
from anchorkit.geometry.arrays import whole_number
from anchorkit.geometry.placement import Resize, Size, size_wh
from anchorkit.models import read_trained

ModelStrides: TypeAlias = Sequence[int] | str | PathLike[str]
"""Strides, also as text such as "8,16,32", or the path of a trained model that has them."""

WIDE_ASSUMPTION = "Images are wider than tall: the augmentation treats the two sides differently."
OTA_ASSUMPTION = "OTA picks its positives among the ratio rule's matches. Here they all count."
USUAL_SIZE = "the usual size"


@dataclass
class ReadOptions:
    """Options for one read of a config. It also collects the reader's `assumptions`."""

    hyp: Path | None = None
    size: tuple[int, int] | None = None
    resize: Resize | None = None
    model_strides: tuple[int, ...] | None = None
    assumptions: list[str] = field(default_factory=list)

    @classmethod
    def checked(
        cls,
        hyp: str | PathLike[str] | None,
        size: Size | None,
        resize: Resize | None,
        model_strides: ModelStrides | None = None,
    ) -> ReadOptions:
        require_type("hyp", hyp, str | PathLike | None, "the path of a hyp file")
        if resize is not None:
            require_choice("resize", resize, ("letterbox", "stretch", "none"), ConfigError)
        return cls(
            None if hyp is None else Path(hyp),
            None if size is None else size_wh(size),
            resize,
            None if model_strides is None else _strides(model_strides),
        )

    def updated(self, new: ReadOptions) -> ReadOptions:
        return ReadOptions(
            new.hyp or self.hyp,
            new.size or self.size,
            new.resize or self.resize,
            new.model_strides or self.model_strides,
        )

    def assume(self, sentence: str) -> None:
        if sentence not in self.assumptions:
            self.assumptions.append(sentence)

    def input_size(
        self, own_wh: tuple[int, int], stride: int, *, because: str | None = None
    ) -> tuple[int, int]:
        """The size asked for, in whole cells of `stride`, or else `own_wh`.

        `because` says where `own_wh` comes from, if not from the file.
        """
        if self.size is None:
            if because:
                self.assume(
                    f"The input is {own_wh[0]}x{own_wh[1]}, {because}. If you train at another "
                    f"size, pass {argument('size')}."
                )
            return own_wh
        w, h = (whole_cells(side, stride) for side in self.size)
        if (w, h) != self.size:
            self.assume(f"The input is rounded up to {w}x{h}, a multiple of the stride {stride}.")
        return w, h

    def stated_size(
        self, own_wh: tuple[int, int] | None, usual_wh: tuple[int, int], stride: int
    ) -> tuple[int, int]:
        """As `input_size`, for a file that may state no size."""
        return self.input_size(own_wh or usual_wh, stride, because=None if own_wh else USUAL_SIZE)

    def resized(self, own: Preprocessing, path: Path) -> Preprocessing:
        """`own` at the size asked for, for a trainer that puts images into the input's corner.

        Where the short side is what is set, one number is that side, and the long limit follows.
        """
        if self.resize not in (None, own.resize) or (self.size and own.resize == "none"):
            raise ConfigError(
                f"{path}: this model's resizing is {own.resize}; to change that, change the config"
            )
        if self.size is None:
            return own
        if own.resize != "short_side":
            return own.with_input_size(self.size)
        short, long = sorted(self.size)
        if short == long:
            long = round(short * max(own.input_size) / min(own.input_size))
        return own.with_input_size((long, short))

    def resize_mode(self, own: Resize, *, because: str | None = None) -> Resize:
        """The mode asked for, or else `own`, which rests on the sentence `because` if given."""
        if self.resize is None and because:
            self.assume(because)
        elif self.resize not in (None, own):
            self.assume(
                f"Resizing is {self.resize} as asked, though the config's is {own}. Set the "
                "trainer to it, or prepare the images so."
            )
        return self.resize or own


def _strides(given: ModelStrides) -> tuple[int, ...]:
    """Finest first."""
    expected = "strides such as 8, 16, 32, or the path of a trained model"
    require_type("model_strides", given, Iterable | PathLike, expected)
    if isinstance(given, str) and re.fullmatch(r"[ ,]*([0-9]{1,9}\b[ ,]*)*", given):
        given = [int(word) for word in given.replace(",", " ").split()]
    elif isinstance(given, str | PathLike):
        given = read_trained(given).strides
    if strides := sorted(whole_number("model_strides", stride) for stride in given):
        return tuple(strides)
    raise ConfigError(f"{argument('model_strides')} gives no strides; expected {expected}")


def whole_cells(side: int, stride: int) -> int:
    """`side` rounded up to a multiple of `stride`, as the trainers do it."""
    return max(side + -side % stride, stride)


def scaled_side(side: float, factor: float, stride: int) -> int:
    """A training size that follows the input size when that changes by `factor`."""
    return int(side) if factor == 1 else max(round(side * factor / stride), 1) * stride
