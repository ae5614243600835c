"""Where a config came from, which decides how new anchors get back into the model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from anchorkit.configs.syntax.text import ConfigText
from anchorkit.configs.syntax.tree import Node
from anchorkit.detector import Detector

_OLD_CONFIG = "To run weights that were trained with the old anchors, you need the old config."


class Origin:
    """A trained model, in which nothing can be changed. The subclasses are the other origins."""

    is_trained: ClassVar[bool] = True
    how_to_tune: ClassVar[str] = "with the trainer's config to see the change, and `--write` it"
    """The end of the sentence "Run `anchorkit tune` ..."."""
    after_tuning: ClassVar[tuple[str, ...]] = (
        "To write these anchors, name the trainer's config in place of the model.",
        _OLD_CONFIG,
    )
    """What to tell a user who got new anchors."""
    why_no_file: ClassVar[str] = "anchors cannot be written into a trained model; name its config"

    @property
    def file(self) -> ConfigFile | None:
        """The text that can be edited."""
        return None

    def lines(self, detector: Detector[Any], classes: int | None, from_scratch: bool) -> str | None:
        """The Python that makes the model this detector, if it is built by a program."""
        return None


@dataclass(frozen=True)
class ConfigFile(Origin):
    """The named file, the files that it inherits, and the places where it names them."""

    is_trained = False
    how_to_tune = "with the same arguments to see the change, and `--write` it"
    after_tuning = (_OLD_CONFIG,)

    source: ConfigText
    bases: tuple[ConfigText, ...] = ()
    references: tuple[Node, ...] = ()

    @property
    def file(self) -> ConfigFile:
        return self


class Program(Origin, ABC):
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

    @abstractmethod
    def lines(self, detector: Detector[Any], classes: int | None, from_scratch: bool) -> str: ...
