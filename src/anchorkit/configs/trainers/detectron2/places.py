"""Which kind of model a Detectron2 config describes, and where that kind keeps its settings."""

from __future__ import annotations

from anchorkit.configs.syntax.tree import Keys, Node

GENERATOR: Keys = ("MODEL", "ANCHOR_GENERATOR")
ARCHITECTURE: Keys = ("MODEL", "META_ARCHITECTURE")
RPN: Keys = ("MODEL", "RPN")
RETINANET: Keys = ("MODEL", "RETINANET")


def head(tree: Node) -> Keys:
    """The settings of the head that has the anchors."""
    return RETINANET if "RetinaNet" in str(tree.at(*ARCHITECTURE)) else RPN


def class_count(tree: Node) -> Keys | None:
    if tree.at(*ARCHITECTURE) == "ProposalNetwork":
        return None
    return *(RETINANET if head(tree) == RETINANET else ("MODEL", "ROI_HEADS")), "NUM_CLASSES"
