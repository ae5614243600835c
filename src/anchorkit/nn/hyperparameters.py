"""Each flavour's loss settings, under its trainer's names, with the stock values as defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Protocol, TypeAlias, get_args

from anchorkit.detector.assigners.shape import V4_IOU_THRESH, V5_HYP
from anchorkit.errors import AnchorkitError, ConfigError, require_choice
from anchorkit.geometry.arrays import number, per_level
from anchorkit.geometry.boxes import IouKind
from anchorkit.head import Head

DARKNET_IOU_GAIN = 100.0
"""Turns a cfg's `iou_normalizer` into a weight for an IoU loss.

Darknet's IoU deltas lack most of the chain rule and are tens of times larger than the true
gradient, so the cfg's small number would barely train the boxes. Found by training the example.
"""

MAX_IOU_WEIGHT = 10.0
"""The limit of the converted value. At twice this, the example's classes train badly."""

_STOCK_IOU_NORMALIZER = 0.07
_MSE_IOU_NORMALIZER = 0.75


@dataclass(frozen=True)
class V2Settings:
    thresh: float = 0.6
    bias_match: bool = True
    rescore: bool = True
    coord_scale: float = 1.0
    object_scale: float = 5.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0


@dataclass(frozen=True)
class V3Settings:
    ignore_thresh: float = 0.7
    truth_thresh: float = 1.0


@dataclass(frozen=True)
class V4Settings(V3Settings):
    iou_thresh: float = V4_IOU_THRESH
    iou_loss: IouKind | Literal["mse"] = "ciou"
    iou_normalizer: float = _STOCK_IOU_NORMALIZER * DARKNET_IOU_GAIN
    obj_normalizer: Sequence[float] = ()
    label_smooth_eps: float = 0.0


@dataclass(frozen=True)
class V5Settings:
    """A gain that is None takes YOLOv5's stock value for the head and the input size."""

    anchor_t: float = V5_HYP["anchor_t"]
    box: float | None = None
    obj: float | None = None
    cls: float | None = None
    obj_pw: float = V5_HYP["obj_pw"]
    cls_pw: float = V5_HYP["cls_pw"]
    fl_gamma: float = V5_HYP["fl_gamma"]
    label_smoothing: float = V5_HYP["label_smoothing"]

    def gains(self, head: Head, input_wh: tuple[int, int]) -> dict[str, float]:
        given = {"box": self.box, "obj": self.obj, "cls": self.cls}
        stock = _v5_gains({}, head, input_wh)
        return {name: stock[name] if gain is None else gain for name, gain in given.items()}


Settings: TypeAlias = V2Settings | V3Settings | V5Settings

_STOCK: dict[str, Settings] = {
    "v2": V2Settings(),
    "v3": V3Settings(),
    "v4": V4Settings(),
    "v5": V5Settings(),
}
_WITHOUT_EFFECT = ("cls_normalizer", "max_delta")


class LossConfig(Protocol):
    """What `YoloLoss.from_config` reads. `anchorkit.read_config` returns one."""

    @property
    def head(self) -> Head | None: ...
    @property
    def loss_settings(self) -> Mapping[str, Any]: ...
    @property
    def input_size(self) -> tuple[int, int]: ...
    def with_classes(self, classes: int) -> LossConfig: ...


def checked_settings(head: Head, given: Mapping[str, Any]) -> Settings:
    """The flavour's stock settings, changed by `given`."""
    stock = _STOCK[head.flavour]
    names = [field.name for field in fields(stock)]
    for name in given:
        if name not in names:
            raise AnchorkitError(
                f"the {head.flavour} loss has no setting {name!r}; it takes {', '.join(names)}"
            )
    if head.flavour == "v4":
        given = {"obj_normalizer": 1.0, **given}
        if given.get("iou_loss") == "mse":
            given = {"iou_normalizer": _MSE_IOU_NORMALIZER, **given}
    return replace(stock, **{name: _checked(name, value, head) for name, value in given.items()})


def config_settings(config: LossConfig, classes: int | None) -> tuple[Head, dict[str, Any]]:
    """The head, and the settings that train as the config's own trainer would."""
    if not hasattr(config, "loss_settings"):
        raise AnchorkitError(
            f"config is a {type(config).__name__}; expected the result of read_config"
        )
    if generator := getattr(config, "generator", None):
        raise ConfigError(
            f"this loss is only for YOLO models, and this one makes its anchors with "
            f"{generator.name}; train it with its own framework's loss"
        )
    head = (config if classes is None else config.with_classes(classes)).head
    if head is None:
        raise ConfigError("this config describes no YOLO head with known anchors and classes")
    settings = dict(config.loss_settings)
    if head.flavour == "v5":
        settings |= _v5_gains(settings, head, config.input_size)
    if "iou_normalizer" in settings and settings.get("iou_loss") != "mse":
        settings["iou_normalizer"] = min(
            settings["iou_normalizer"] * DARKNET_IOU_GAIN, MAX_IOU_WEIGHT
        )
    return head, {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}


def _v5_gains(hyp: Mapping[str, Any], head: Head, input_wh: tuple[int, int]) -> dict[str, float]:
    """A hyp file's gains are for three levels, 80 classes and 640 pixels. YOLOv5 scales them."""
    hyp, levels = {**V5_HYP, **hyp}, 3 / len(head.strides)
    return {
        "box": hyp["box"] * levels,
        "obj": hyp["obj"] * levels * (max(input_wh) / 640) ** 2,
        "cls": hyp["cls"] * levels * head.classes / 80,
    }


def _checked(name: str, value: Any, head: Head) -> Any:
    if name == "iou_loss":
        require_choice(name, value, ("mse", *get_args(IouKind)))
        return value
    if name in ("bias_match", "rescore"):
        require_choice(name, value, (False, True))
        return bool(value)
    if name == "obj_normalizer":
        return per_level(name, value, len(head.strides))
    if name in ("label_smooth_eps", "label_smoothing"):
        return number(name, value, high=1)
    return number(name, value)
