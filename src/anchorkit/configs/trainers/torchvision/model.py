"""What is known of a torchvision model, from its builder's name or from the model itself."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anchorkit.configs.config import Config
from anchorkit.configs.options import ReadOptions
from anchorkit.configs.trainer import Trainer
from anchorkit.configs.trainers.torchvision.lines import Family, Target, lines_for
from anchorkit.detector import Detector
from anchorkit.detector.assigners.iou import Fallback
from anchorkit.errors import ConfigError, Problem, argument

MATCHER_FALLBACK = Fallback("all", "own_best")
SSD_FALLBACK = Fallback("first", "last_box")

_ADVICE = (
    "Paste the lines into your training program, and also wherever you load the trained model: "
    "its checkpoint holds no anchors."
)


@dataclass(frozen=True)
class TorchvisionModel:
    """A model before any option changes it. It holds no reference to a live model."""

    name: str
    detector: Detector[Any]
    target: Target
    problems: tuple[Problem, ...] = ()
    assumptions: tuple[str, ...] = ()

    def read(self, options: ReadOptions) -> Config:
        path, own = Path(self.name), self.detector.preprocessing
        is_fixed = self.target.family is Family.SSD
        preprocessing = options.resized(own, path)
        if is_fixed and preprocessing != own:
            width, height = own.input_size
            raise ConfigError(
                f"{path}: this model is built for an input of {width}x{height}, and takes no "
                f"other; leave out {argument('size')}"
            )
        for sentence in self.assumptions:
            options.assume(sentence)
        options.assume("Your data loader does not crop or rescale the images.")
        return Config(
            path=path,
            trainer=Trainer("torchvision", fixed_input=is_fixed, advice=(_ADVICE,)),
            detector=self.detector.with_input_size(preprocessing.input_size),
            classes=self.target.classes,
            problems=self.problems,
            code=self,
        )

    def lines(self, config: Config, *, from_scratch: bool) -> str:
        return lines_for(self.target, self.detector.preprocessing, config, from_scratch)
