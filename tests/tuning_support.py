"""Small datasets and configs for `check` and `tune`."""

from dataclasses import replace

import numpy as np

import anchorkit as ak
from anchorkit.detector import Augmentation

STOCK = np.reshape(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], (9, 2)
)


def config(flavour, anchors=STOCK, strides=(8, 16, 32), masks=None, augment=True, size=640):
    head = ak.Head(flavour, anchors=anchors, strides=strides, masks=masks, classes=1)
    found = ak.read_config(head, size=size)
    return found if augment else with_preprocessing(found, augmentation=Augmentation())


def with_preprocessing(config, **changes):
    preprocessing = replace(config.detector.preprocessing, **changes)
    return replace(config, detector=replace(config.detector, preprocessing=preprocessing))


def sizes(n, side_px, spread=0.2, seed=0):
    rng = np.random.default_rng(seed)
    wh = np.exp(rng.normal(0, spread, (n, 1)) + rng.normal(0, spread / 2, (n, 2)))
    return np.minimum(wh * side_px, 630)


def dataset(*groups_wh, per_image=4):
    """Boxes of these sizes scattered over 640 px images, a class for each group."""
    rng = np.random.default_rng(0)
    wh = np.vstack(groups_wh)
    return ak.Boxes.from_arrays(
        np.hstack([rng.uniform(wh / 2, 640 - wh / 2), wh]),
        image_wh=(640, 640),
        image_index=rng.permutation(len(wh)) // per_image,
        class_id=np.repeat(np.arange(len(groups_wh)), list(map(len, groups_wh))),
    )


def is_accepted(result):
    """Keep, or change only for a limit that `tune` says it cannot lift."""
    return result.verdict == "keep" or (result.after is None and "`tune` cannot" in result.reason)


def unmatched_by_ratio(wh, levels, anchor_t=4):
    ratios = wh[:, None] / np.vstack([level.anchors for level in levels])
    return int((np.maximum(ratios, 1 / ratios).max(axis=2).min(axis=1) >= anchor_t).sum())


def photos(wh, image_wh):
    rng = np.random.default_rng(0)
    wh = np.minimum(wh, np.subtract(image_wh, 1))
    cxcywh = np.hstack([rng.uniform(wh / 2, image_wh - wh / 2), wh])
    return ak.Boxes.from_arrays(cxcywh, image_wh=image_wh, image_index=np.arange(len(wh)) // 4)


def real_dataset(shared, name):
    arrays = dict(np.load(shared / "data" / "boxes" / f"{name}.npz"))
    image_wh = np.ones((arrays["img"].max() + 1, 2))
    image_wh[arrays["img"]] = arrays["img_wh"]
    cxcywh = np.hstack([arrays["cxcy"], arrays["wh"]])
    return ak.Boxes.from_arrays(
        cxcywh,
        image_wh=image_wh,
        image_index=arrays["img"],
        class_id=arrays["cls"],
        class_names=arrays["names"].tolist(),
    )
