"""What a reader finds in a trainer's file, and how the user's size and resizing are put over it.

A reader describes the file as it is, once. It never sees the size or the resizing that the user
asks for: `overridden` applies those, for all trainers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from anchorkit.configs.network import Layers
from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainer import Trainer, Unit, order_problems, unit_problems, zero_problems
from anchorkit.detector import Detector, Limit, Preprocessing
from anchorkit.errors import ConfigError, Problem, argument
from anchorkit.geometry.placement import Resize

WIDE_ASSUMPTION = "Images are wider than tall: the augmentation treats the two sides differently."
OTA_ASSUMPTION = "OTA picks its positives among the ratio rule's matches. Here they all count."
_OLD_CONFIG = "To run weights that were trained before this change, you need the old config."


@dataclass(frozen=True)
class ReadOptions:
    """What a reader may need beside the file."""

    hyp: Path | None = None
    model_strides: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Overrides:
    """What the user asks for in place of the file's own values."""

    size: tuple[int, int] | None = None
    resize: Resize | None = None


class Unless(NamedTuple):
    """An assumption that is not needed if the user gives the `override`."""

    override: Literal["size", "resize"]
    sentence: str


Assumptions: TypeAlias = list[str | Unless]
"""A reader makes one such list, and its helpers add to it. Repeats are dropped later."""


def assumed_size(input_wh: tuple[int, int], because: str = "the usual size") -> Unless:
    """For an input size that is not in the file. `because` says where it comes from."""
    return Unless(
        "size",
        f"The input is {input_wh[0]}x{input_wh[1]}, {because}. If you train at another size, pass "
        f"{argument('size')}.",
    )


class Origin:
    """Where a config came from, which decides how new anchors get back into the model.

    This one is a trained model, in which nothing can be changed.
    """

    is_trained: ClassVar[bool] = True
    how_to_tune: ClassVar[str] = "with the trainer's config to see the change, and `--write` it"
    """The end of the sentence "Run `anchorkit tune` ..."."""
    after_tuning: ClassVar[tuple[str, ...]] = (
        "To write this change, name the trainer's config in place of the model.",
        _OLD_CONFIG,
    )
    """What to tell a user who got new anchors."""
    why_no_file: ClassVar[str] = "a trained model cannot be changed; name its config"

    @property
    def file(self) -> ConfigFile | None:
        """The text that can be edited."""
        return None

    def lines(self, detector: Detector[Any], classes: int | None, from_scratch: bool) -> str | None:
        """The Python that makes the model this detector, if it is built by a program."""
        return None


@dataclass(frozen=True)
class ConfigFile(Origin):
    """The named file, the files that it inherits, and the places where it names them.

    Attributes:
        renamed: For a trainer that reads something from the file's name: it is given a copy, and
            makes it mean the same under its new name.
    """

    is_saved: ClassVar[bool] = True
    is_trained = False
    how_to_tune = "with the same arguments to see the change, and `--write` it"
    after_tuning = (_OLD_CONFIG,)

    source: ConfigText
    bases: tuple[ConfigText, ...] = ()
    references: tuple[Node, ...] = ()
    renamed: Callable[[ConfigText], ConfigText] | None = None

    @property
    def file(self) -> ConfigFile:
        return self


class UnsavedFile(ConfigFile):
    """Text that is in no file of its name: that of a stock name, or the YAML in a checkpoint."""

    is_saved = False
    how_to_tune = "with the same arguments to see the change, and `-o model.yaml` to save it"


class Program(Origin):
    """A model that the user's own program builds, so that there is no file to read or write."""

    is_trained = False
    how_to_tune = "with the same arguments to get the lines to paste"
    after_tuning = (
        "Weights that were trained with the old anchors need fine-tuning with the new ones.",
    )
    why_no_file = (
        "this model has no config file to write or copy; `tune` gives the lines to paste into "
        "your program"
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """A trainer's file as it is. `Config` says what the public fields mean.

    Attributes:
        head_options: `Head`'s flavour and decoding options. None if no flavour covers the model.
        layers: The file's layers, behind `Config.network`.
        anchors_at: Where the anchors are written. If it is given, their sizes and order are
            checked, at whichever input size is used.
        anchor_unit: What the numbers at `anchors_at` count.
        has_comments: The trainer skips a line that starts with #.
        follow: Sets all else that depends on the input size or the resizing, such as training
            sizes or advice. It is called for every input, also for the file's own, and is given
            the description with that input in its detector. Make it a function or a `partial`,
            so that a `Config` can be pickled.
    """

    path: Path
    trainer: Trainer
    detector: Detector[Any]
    classes: int | None = None
    loss_settings: dict[str, Any] = field(default_factory=dict)
    problems: Sequence[Problem] = ()
    assumptions: Sequence[str | Unless] = ()
    head_options: dict[str, Any] | None = None
    origin: Origin = field(default_factory=Origin, repr=False)
    layers: Layers | None = field(default=None, repr=False)
    anchors_at: Node | None = field(default=None, repr=False)
    anchor_unit: Unit = "pixels"
    has_comments: bool = True
    follow: Callable[[Description], Description] | None = field(default=None, repr=False)

    def with_preprocessing(self, **changes: Any) -> Description:
        preprocessing = replace(self.detector.preprocessing, **changes)
        return replace(self, detector=replace(self.detector, preprocessing=preprocessing))

    def detecting(self, limit: Limit | None) -> Description:
        return replace(self, detector=replace(self.detector, max_detections=limit))

    def advising(self, *advice: str) -> Description:
        return replace(self, trainer=replace(self.trainer, advice=(*self.trainer.advice, *advice)))

    def assuming(self, *assumptions: str | Unless) -> Description:
        return replace(self, assumptions=(*self.assumptions, *assumptions))


def overridden(stated: Description, asked: Overrides) -> Description:
    """With the input that the user asks for, and all that follows from it.

    Its assumptions are the sentences that `asked` leaves standing, each once.

    Raises:
        ConfigError: If the model cannot take that input.
    """
    is_padded = stated.detector.preprocessing.padding is not None
    new = _in_corner(stated, asked) if is_padded else _on_grid(stated, asked)
    new = stated.follow(new) if stated.follow else new
    standing = dict.fromkeys(
        item if isinstance(item, str) else item.sentence
        for item in new.assumptions
        if isinstance(item, str) or getattr(asked, item.override) is None
    )
    problems = (*new.problems, *_anchor_problems(new))
    return replace(new, problems=problems, assumptions=tuple(standing))


def _on_grid(found: Description, asked: Overrides) -> Description:
    """For a YOLO, whose input is a whole number of cells, and which can resize in any way."""
    own, strides = found.detector.preprocessing, found.detector.strides
    if asked.size:
        # The backbone can be coarser than every level, and its grid must be whole too.
        stride = max(*strides, found.layers.variant(strides).size_multiple if found.layers else 1)
        w, h = (whole_cells(side, stride) for side in asked.size)
        found = found.with_preprocessing(input_size=(w, h))
        if (w, h) != asked.size:
            rounded = f"The input is rounded up to {w}x{h}, a multiple of the stride {stride}."
            found = found.assuming(rounded)
    if asked.resize in (None, own.resize):
        return found
    return found.with_preprocessing(resize=asked.resize).assuming(
        f"Resizing is {asked.resize} as asked, though the config's is {own.resize}. Set the "
        "trainer to it, or prepare the images so."
    )


def _in_corner(found: Description, asked: Overrides) -> Description:
    """For a trainer that puts images into the input's corner, and resizes in its own way."""
    own, trainer = found.detector.preprocessing, found.trainer
    if asked.resize not in (None, own.resize) or (asked.size and own.resize == "none"):
        raise ConfigError(
            f"{found.path}: this model's resizing is {own.resize}; to change that, change the "
            "config"
        )
    if asked.size is None:
        return found
    asked_wh = _limits(own, asked.size) if own.resize == "short_side" else asked.size
    if trainer.fixed_input and asked_wh != own.input_size:
        raise ConfigError(
            f"{found.path}: this model is made for one input size, {own.input_size[0]}x"
            f"{own.input_size[1]}, and takes no other; leave out {argument('size')}"
        )
    w, h = (whole_cells(max(n, trainer.min_input_px), trainer.size_multiple) for n in asked_wh)
    found = replace(found, detector=found.detector.with_input_size((w, h)))
    rounded = f"The input is rounded up to {w}x{h}, which the feature extractor takes."
    return found if (w, h) == asked_wh else found.assuming(rounded)


def _anchor_problems(found: Description) -> Iterator[Problem]:
    if (place := found.anchors_at) is None:
        return
    levels, input_wh = found.detector.levels, found.detector.input_size
    yield from zero_problems(place)
    yield from unit_problems(levels, input_wh, found.anchor_unit, place.problem)
    # A reader that knows what its trainer does about the order has said so already.
    if all(problem.code != "anchor_order" for problem in found.problems):
        yield from order_problems(levels, input_wh, place.problem)


def _limits(own: Preprocessing, size: tuple[int, int]) -> tuple[int, int]:
    """The limits of the long and the short side. One number is the short, and the long follows."""
    short, long = sorted(size)
    if short == long:
        long = round(short * max(own.input_size) / min(own.input_size))
    return long, short


def whole_cells(side: int, stride: int) -> int:
    """`side` rounded up to a multiple of `stride`, as the trainers do it."""
    return max(side + -side % stride, stride)


class Scaling(NamedTuple):
    """Changes a file's other sizes in proportion, as its input goes from `own_wh` to `new_wh`.

    A side that changes becomes a multiple of `multiple`.
    """

    own_wh: tuple[int, int]
    new_wh: tuple[int, int]
    multiple: int = 1

    def side(self, side_px: float, axis: int) -> int:
        """`axis` is 0 for a width or a long side, and 1 for a height or a short side."""
        if (factor := self.new_wh[axis] / self.own_wh[axis]) == 1:
            return int(side_px)
        return max(round(side_px * factor / self.multiple), 1) * self.multiple

    def size(self, wh: Sequence[float]) -> tuple[int, int]:
        return self.side(wh[0], 0), self.side(wh[1], 1)
