"""Datasets with planted detections. A box is a row of image, class, x, y, w and h."""

import json

import numpy as np

import anchorkit as ak

SIDE = 320
NAMES = ("ant", "bee", "cat")


def scene(n_images=40, sides=(6, 70), seed=0, classes=3):
    """Sixteen boxes in each image, each alone in its cell, with sides spread evenly in octaves."""
    rng = np.random.default_rng(seed)
    image, cell = np.divmod(np.arange(16 * n_images), 16)
    side = np.exp(rng.uniform(*np.log(sides), len(image))).round()
    xy = np.column_stack(np.divmod(cell, 4)) * 80 + 2
    return np.column_stack([image, rng.integers(classes, size=len(image)), xy, side, side])


def as_boxes(boxes, names=NAMES):
    return ak.Boxes.from_arrays(
        np.hstack([boxes[:, 2:4] + boxes[:, 4:] / 2, boxes[:, 4:]]),
        image_wh=np.full((int(boxes[:, 0].max()) + 1, 2), SIDE),
        image_index=boxes[:, 0].astype(int),
        class_id=boxes[:, 1].astype(int),
        class_names=names,
    )


def as_found(boxes, scores=0.9, n_images=40):
    """For each image, rows of corners, confidence and class."""
    scores = np.broadcast_to(scores, len(boxes))
    rows = np.column_stack([boxes[:, 2:4], boxes[:, 2:4] + boxes[:, 4:], scores, boxes[:, 1]])
    return [rows[boxes[:, 0] == image] for image in range(n_images)]


def causes(scores):
    return {cause: count for cause, count in scores.misses.items() if count}


def codes(scores):
    return [problem.code for problem in scores.problems]


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_coco(path, boxes, category_ids=(1, 2, 3), image_ids=None, names=NAMES, crowd=()):
    image_ids = image_ids or range(int(boxes[:, 0].max()) + 1)
    images = [
        {"id": image_id, "file_name": f"{100 + i:06}.png", "width": SIDE, "height": SIDE}
        for i, image_id in enumerate(image_ids)
    ]
    annotations = [
        {"id": i + 1, "iscrowd": int(i in crowd), "area": row["bbox"][2] * row["bbox"][3], **row}
        for i, row in enumerate(results(boxes, None, category_ids, image_ids))
    ]
    categories = [{"id": i, "name": name} for i, name in zip(category_ids, names, strict=True)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_json(path, content)


def results(boxes, scores=0.9, category_ids=(1, 2, 3), image_ids=range(1000)):
    return [
        {"image_id": image_ids[int(image)], "category_id": category_ids[int(class_id)], "bbox": box}
        | ({} if score is None else {"score": score})
        for (image, class_id, *box), score in zip(
            boxes.tolist(), np.broadcast_to(scores, len(boxes)).tolist(), strict=True
        )
    ]


def write_yolo(folder, boxes, scores=None):
    folder.mkdir(parents=True)
    cxcywh = np.hstack([boxes[:, 2:4] + boxes[:, 4:] / 2, boxes[:, 4:]]) / SIDE
    rows = np.column_stack([boxes[:, 1], cxcywh, *[np.full(len(boxes), scores)] * bool(scores)])
    for image in np.unique(boxes[:, 0]).astype(int):
        np.savetxt(folder / f"{100 + image:06}.txt", rows[boxes[:, 0] == image], "%.8g")
    return folder


def messy(seed):
    """Overlapping boxes, crowds, empty images, ties of scores and of IoUs, and shuffled ids."""
    rng = np.random.default_rng(seed)
    n = 150
    place = rng.integers(0, 25, (n, 2)) * 8, rng.integers(1, 25, (n, 2)) * 4
    boxes = np.column_stack([rng.integers(12, size=n), rng.integers(3, size=n), *place])
    found = boxes[rng.integers(n, size=600)]
    found[:, 2:] += rng.integers(-2, 3, (600, 4)) * 2 - [0, 0, -2, -2]
    found[:60, 0], found[60:120, 1] = rng.integers(15, size=60), rng.integers(3, size=60)
    image_ids = rng.permutation(50)[:15].tolist()
    truth = {"boxes": boxes, "image_ids": image_ids, "crowd": range(10)}
    return truth, results(found, rng.integers(1, 20, 600) / 20, image_ids=image_ids)
