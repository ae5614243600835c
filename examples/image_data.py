"""Labelled images held in memory: generated or read from a dataset, and drawn as batches."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageDraw

import anchorkit as ak
from anchorkit.geometry.placement import Placement
from anchorkit.inference.images import Frame

SCALE_JITTER = (0.5, 1.5)
GREY = 114
MIN_VISIBLE_AREA = 0.3


@dataclass(frozen=True)
class ImageData:
    images: np.ndarray  # (n, size, size, 3) uint8 RGB
    labels: list[np.ndarray]  # for each image, (k, 5): class, x1, y1, x2, y2 in its pixels
    class_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def size(self) -> int:
        return self.images.shape[1]

    @property
    def box_wh_px(self) -> np.ndarray:
        labels = np.concatenate(self.labels)
        return labels[:, 3:] - labels[:, 1:3]

    def split(self) -> tuple[ImageData, ImageData]:
        """Three quarters to train on and a quarter to test on, the same ones in every run."""
        if len(self) < 4:
            raise ak.DatasetError(f"there are {len(self)} images; training needs at least 4")
        held_out, rest = np.split(np.random.default_rng(0).permutation(len(self)), [len(self) // 4])
        return self._subset(rest), self._subset(held_out)

    def _subset(self, indices: np.ndarray) -> ImageData:
        return replace(self, images=self.images[indices], labels=[self.labels[i] for i in indices])


def generated_shapes(size: int = 160, count: int = 1200) -> ImageData:
    """Rectangles, ellipses and triangles of many sizes on noise."""
    rng = np.random.default_rng(0)
    images, labels = zip(*(_scene(rng, size) for _ in range(count)), strict=True)
    return ImageData(np.stack(images), list(labels), ("rectangle", "ellipse", "triangle"))


def _scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    image = Image.fromarray(rng.integers(0, 90, (size, size, 3), dtype=np.uint8))
    draw, labels = ImageDraw.Draw(image), np.empty((0, 5))
    for _ in range(rng.integers(1, 7)):
        wh = size * np.exp(rng.uniform(np.log(0.1), np.log(0.5)) + rng.uniform(-0.3, 0.3, 2))
        low = rng.uniform(0, size - wh)
        x1, y1, x2, y2 = box = np.concatenate([low, low + wh]).round()
        if ((labels[:, 1:3] < box[2:]) & (labels[:, 3:] > box[:2])).all(axis=1).any():
            continue
        kind, colour = rng.integers(3), tuple(rng.integers(110, 256, 3))
        if kind == 2:
            draw.polygon([(x1, y2 - 1), (x2 - 1, y2 - 1), ((x1 + x2) / 2, y1)], colour)
        else:
            (draw.rectangle, draw.ellipse)[kind]((x1, y1, x2 - 1, y2 - 1), colour)
        labels = np.vstack([labels, [kind, *box]])
    return np.asarray(image), labels


def read_images(boxes: ak.Boxes, size: int = 320) -> ImageData:
    """A dataset's images and boxes, letterboxed into squares."""
    images = np.full((boxes.n_images, size, size, 3), GREY, dtype=np.uint8)
    order = np.argsort(boxes.image_index, kind="stable")
    starts = np.searchsorted(boxes.image_index[order], np.arange(1, boxes.n_images))
    labels = []
    for index, rows in enumerate(np.split(order, starts)):
        image = _open(boxes, index)
        place = Placement("v5", image.size, (size, size), letterbox=True)
        (x, y), (w, h) = place.offset_xy, place.resized_wh
        images[index, y : y + h, x : x + w] = image.resize((w, h), Image.Resampling.BILINEAR)
        centre, wh = np.split(boxes.cxcywh[rows] / np.tile(boxes.image_wh[index], 2), 2, axis=1)
        corners = np.hstack([centre - wh / 2, centre + wh / 2]) * (w, h, w, h) + (x, y, x, y)
        labels.append(np.column_stack([boxes.class_id[rows], corners]))
    return ImageData(images, labels, boxes.class_names)


def _open(boxes: ak.Boxes, index: int) -> Image.Image:
    path = boxes.image_path(index)
    if path is None:
        raise ak.DatasetError(
            f"no file for image {boxes.image_names[index]}; training needs the images, unpacked"
        )
    return Frame(str(path)).pixels


def augmented_batch(data: ImageData, seeds: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """For each seed a random image, mirrored, scaled and moved; and `YoloLoss`'s targets."""
    images = np.full((len(seeds), data.size, data.size, 3), GREY, dtype=np.uint8)
    targets = []
    for row, seed in enumerate(seeds):
        rng = np.random.default_rng(seed)
        index = rng.integers(len(data))
        class_id, corners = data.labels[index][:, 0], data.labels[index][:, 1:]
        source = as_tensor(data.images[index : index + 1])
        if rng.random() < 0.5:
            source, corners = source.flip(3), corners[:, [2, 1, 0, 3]] * (-1, 1, -1, 1)
            corners[:, ::2] += data.size
        side = round(data.size * rng.uniform(*SCALE_JITTER))
        offset_xy = (rng.random(2) * (data.size - side)).astype(int)
        _paste(source, images[row], side, offset_xy)

        corners = corners * side / data.size + np.tile(offset_xy, 2)
        low, high = np.split(corners.clip(0, data.size), 2, axis=1)
        seen = (high - low).prod(1) > MIN_VISIBLE_AREA * (corners[:, 2:] - corners[:, :2]).prod(1)
        boxes = np.hstack([(low + high) / 2, high - low]) / data.size
        targets.append(np.column_stack([np.full(len(boxes), row), class_id, boxes])[seen])
    return as_tensor(images), torch.from_numpy(np.concatenate(targets))


def as_tensor(images: np.ndarray) -> torch.Tensor:
    """(N, 3, H, W), with the channels still last in memory, which convolutions are fastest on."""
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def _paste(source: torch.Tensor, canvas: np.ndarray, side: int, offset_xy: np.ndarray) -> None:
    """Resizes `source` to `side` and puts its corner at `offset_xy`, which may be outside."""
    resized = torch.nn.functional.interpolate(source, side, mode="bilinear")
    pixels = resized[0].permute(1, 2, 0).numpy()
    length = min(side, canvas.shape[1])
    (x, y), (left, top) = offset_xy.clip(min=0), (-offset_xy).clip(min=0)
    canvas[y : y + length, x : x + length] = pixels[top : top + length, left : left + length]
