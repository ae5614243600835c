"""`Network`: what a model costs to run, and which levels can be dropped from it or added."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.trainer import Command
from anchorkit.errors import ConfigError

Strides: TypeAlias = tuple[int, ...]
"""Finest first."""


class Outputs(NamedTuple):
    """What a cell predicts. Without anchors, `anchors` is 1; without DFL, `reg_max`."""

    classes: int
    anchors: int
    reg_max: int = 1


class Flops(NamedTuple):
    """Operations for each pixel of the input and, in attention, for each pair of pixels."""

    per_pixel: float
    per_pair: float = 0


class Variant(ABC):
    """A model's layers, with one set of levels.

    Attributes:
        size_multiple: The input's sides must be multiples of this, for joined grids to fit.
        advice: What the user must know about pretrained weights.
    """

    size_multiple: int
    advice: tuple[str, ...] = ()

    def fit_weights(self, command: Command) -> Command:
        """`command`, without the pretrained weights that no longer fit these layers."""
        return command

    @abstractmethod
    def flops(self, outputs: Outputs) -> Flops | None:
        """None if the cost of a module is not known."""

    @abstractmethod
    def text(self) -> ConfigText:
        """The file with these layers. The trainer's `write` must still put the anchors in."""


class Layers(ABC):
    """The layers in a trainer's file. `strides` are those of the file's own levels."""

    def __init__(self, source: ConfigText, strides: Strides) -> None:
        self.source, self.strides = source, strides
        self._variants: dict[Strides, Variant] = {}

    def variant(self, strides: Strides) -> Variant:
        """Raises ConfigError, with the reason, if these levels cannot be written safely."""
        if strides not in self._variants:
            if strides != self.strides and len(set(self.strides)) < len(self.strides):
                raise self.refusal(strides, "two of the model's levels have the same stride")
            if strides not in (self.strides, *self.runs()):
                raise self.refusal(
                    strides,
                    "levels can be dropped only at either end, and only the next finer one can be "
                    "added; list them finest first, and keep one of the model's own",
                )
            self._variants[strides] = self._variant(strides)
        return self._variants[strides]

    def refusal(self, strides: Strides, reason: str) -> ConfigError:
        return ConfigError(
            f"{self.source.path}: the strides {list(self.strides)} cannot be changed to "
            f"{list(strides)}: {reason}"
        )

    @abstractmethod
    def _variant(self, strides: Strides) -> Variant: ...

    def runs(self) -> list[Strides]:
        """Each run of neighbouring levels, among the model's own and one finer level."""
        known = (self.strides[0] // 2, *self.strides)
        ends = range(len(known), 1, -1)
        return [known[start:end] for end in ends for start in range(end)]


@dataclass(frozen=True, eq=False)
class Network:
    """A model's layers, as `Config.network` gives them.

    Attributes:
        strides: The config's levels, finest first.

    Examples:
        >>> network = ak.read_config("demo/model.yaml").network
        >>> network.flops((640, 640), (8, 16)) < network.flops((640, 640))
        True
    """

    strides: Strides
    layers: Layers = field(repr=False)
    outputs: Outputs
    _flops: dict[Strides, Flops | None] = field(default_factory=dict, repr=False)

    def flops(
        self, input_wh: tuple[int, int], strides: Sequence[int] | None = None
    ) -> float | None:
        """The operations for one image, counted as the trainer counts them.

        A multiply and an add are two operations. Divide by 1e9 for GFLOPs or BFLOPs.

        Args:
            input_wh: The input's width and height in pixels.
            strides: One of `variants()`. By default the config's own.

        Returns:
            The count, or None if the cost of a module is not known.

        Raises:
            ConfigError: If `strides` is not one of `variants()`.
        """
        key = self.strides if strides is None else tuple(strides)
        if key not in self._flops:
            self._flops[key] = self.layers.variant(key).flops(self.outputs)
        cost, pixels = self._flops[key], input_wh[0] * input_wh[1]
        return None if cost is None else (cost.per_pixel + cost.per_pair * pixels) * pixels

    def variants(self) -> tuple[Strides, ...]:
        """The sets of strides that can be written safely. The file's own comes first."""
        found = [self.layers.strides]
        for strides in self.layers.runs():
            with suppress(ConfigError):
                self.layers.variant(strides)
                found.append(strides)
        return tuple(dict.fromkeys(found))

    @property
    def size_multiple(self) -> int:
        """The input's sides must be multiples of this. It can exceed every level's stride."""
        return self.layers.variant(self.strides).size_multiple


def feeding(sources: Sequence[Sequence[int]], ends: Iterable[int]) -> set[int]:
    """`ends` and all layers that they depend on. `sources[i]` are the layers that i reads."""
    found = set(ends)
    for index in reversed(range(len(sources))):
        if index in found:
            found.update(source for source in sources[index] if source >= 0)
    return found


def feeding_only(
    sources: Sequence[Sequence[int]], dropped: Iterable[int], kept: Iterable[int]
) -> set[int]:
    """The layers that nothing but `dropped` needs. A layer that feeds no level is left alone."""
    candidates = feeding(sources, dropped)
    return candidates - feeding(sources, {*kept, *(set(range(len(sources))) - candidates)})
