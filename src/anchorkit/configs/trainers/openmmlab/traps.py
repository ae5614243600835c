"""Mistakes that MMDetection trains through in silence, and that only the user can put right."""

from __future__ import annotations

from collections.abc import Iterator

from anchorkit.configs.syntax.inheritance import InheritedConfig
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainers.openmmlab import places
from anchorkit.errors import Problem

# The stages of these backbones have the strides 4, 8, 16 and 32.
_FOUR_STAGES = ("ResNet", "ResNetV1d", "ResNeXt", "Res2Net", "ResNeSt", "SwinTransformer")
_OTHER_STRIDES = ("strides", "patch_size")


def stride_problems(tree: Node, strides: tuple[int, ...]) -> Iterator[Problem]:
    real = _pyramid_strides(tree)
    if real and real != strides:
        yield tree.need(*places.anchor_head(tree), "anchor_generator", "strides").problem(
            "strides_mismatch",
            f"strides is {list(strides)}, but the backbone and the neck give {list(real)}, so the "
            "anchors do not lie on their cells. To change their size, use scales or base_sizes",
        )


def pipeline_problems(inherited: InheritedConfig) -> Iterator[Problem]:
    variable, used = (
        inherited.written_here("train_pipeline"),
        places.pipeline(inherited.tree, "train"),
    )
    if variable and used and all(inherited.distance(transform) for transform in used):
        own = [transform for _, transform in variable.entries()]
        if any(inherited.distance(transform) == 0 for transform in own):
            yield variable.problem(
                "ignored_setting",
                "train_pipeline is not passed to the dataset of train_dataloader, so it has no "
                "effect; the pipeline of the base file is used",
            )


def _pyramid_strides(tree: Node) -> tuple[int, ...] | None:
    """The strides of the levels, if the backbone and the neck are stock ones."""
    backbone, neck = tree.get("model", "backbone"), tree.get("model", "neck")
    if not (backbone and neck) or any(map(backbone.get, _OTHER_STRIDES)):
        return None
    if places.kind(backbone) not in _FOUR_STAGES or places.kind(neck) not in ("FPN", "PAFPN"):
        return None
    stages = backbone.at("out_indices") or [0, 1, 2, 3]
    start, count = neck.at("start_level") or 0, neck.at("num_outs")
    is_plain = any(stages == [0, 1, 2, 3][first:] for first in range(4))
    if not (is_plain and start in range(len(stages)) and count in range(1, 10)):
        return None
    return tuple(4 << int(stages[int(start)] + level) for level in range(int(count)))
