"""How an MMDetection head with an anchor generator matches boxes."""

from __future__ import annotations

from anchorkit.configs import generator_values as values
from anchorkit.configs.options import ReadOptions
from anchorkit.configs.syntax.tree import Node
from anchorkit.configs.trainers.openmmlab import places
from anchorkit.detector import Padding
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.assigners.iou import Atss, Fallback, IouAssigner, MaxIou

_MAX_TOPK = 100
# Their configs name an assigner, but the positives are chosen by the model's predictions.
_LEARNT = ("FreeAnchorRetinaHead", "PAAHead", "LADHead", "DDODHead", "TOODHead")


def read_assigner(tree: Node, padding: Padding, options: ReadOptions) -> IouAssigner:
    keys = places.anchor_head(tree)
    head = tree.need(*keys)
    if places.kind(head) in _LEARNT:
        raise head.error(
            f"{places.kind(head)} chooses its positives by the model's own predictions, so its "
            "anchors cannot be judged from the labels"
        )
    if places.kind(head) not in places.ANCHOR_HEADS:
        options.assume(f"The head at {head.place} uses its anchors as AnchorHead does.")
    # MMDetection 2 kept train_cfg beside the model at first.
    owner = () if tree.get("train_cfg") and not tree.get("model", "train_cfg") else ("model",)
    settings_keys = (*owner, "train_cfg", *(["rpn"] if keys == places.RPN else []))
    node = tree.need(*settings_keys, "assigner")
    margin_px = tree.need(*settings_keys).number_at("allowed_border", -1, -values.MAX_INPUT_PX)
    multiple = None if padding.to_wh else padding.multiple
    border = Border("drop" if margin_px >= 0 else "none", max(margin_px, 0), multiple)
    if places.kind(node.get("iou_calculator")) not in ("", "BboxOverlaps2D"):
        options.assume(f"The iou_calculator at {node.place} gives the plain IoU.")
    if places.kind(node) == "MaxIoUAssigner":
        return _max_iou(node, border, options)
    if places.kind(node) == "ATSSAssigner" and not node.get("alpha"):
        values.between(node.need("topk"), 1, _MAX_TOPK, "a number of candidates")
        return Atss(topk=node.need("topk").whole(), border=border)
    raise node.need("type").unexpected("MaxIoUAssigner or plain ATSSAssigner, which are modelled")


def _max_iou(node: Node, border: Border, options: ReadOptions) -> MaxIou:
    negative, least = node.need("neg_iou_thr"), node.get("min_pos_iou")
    if isinstance(negative.value, list):
        options.assume("Anchors below the range of neg_iou_thr count as negatives, not as ignored.")
        negative = negative.two_items().value[1]
    fallback = Fallback(
        "all" if node.flag("gt_max_assign_all", True) else "first",
        "last_box",
        values.iou(least) if least else 0,
    )
    return MaxIou(
        positive=values.between(node.need("pos_iou_thr"), 0.01, 1, "an IoU"),
        negative=values.iou(negative),
        fallback=fallback if node.flag("match_low_quality", True) else None,
        border=border,
    )
