"""Fine-tunes torchvision's RetinaNet with tuned anchors, and reports its mAP.

python examples/retinanet.py BCCD/ --save bccd.pt   # any dataset that read_boxes takes
python examples/retinanet.py BCCD/ --stock-anchors  # the run to compare with
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from evaluation import mean_average_precision
from image_data import ImageData, as_tensor, read_images
from torchvision.models.detection import RetinaNet, retinanet_resnet50_fpn
from train import run_command

import anchorkit as ak

TRAINING_SCALES = (0.8, 0.9, 1.0)  # the last is also the scale of testing
LEARNING_RATE = 1e-4
WARM_UP_STEPS = 100


def fitted_model(data: ImageData, *, from_scratch: bool, stock: bool) -> tuple[RetinaNet, str]:
    """A model with a size, anchors and classes for `data`, and the lines that gave it those."""
    min_size = tuple(round(data.size * scale) for scale in TRAINING_SCALES)
    model = retinanet_resnet50_fpn(
        weights=None if from_scratch else "DEFAULT",
        weights_backbone=None,
        min_size=min_size,
        max_size=data.size,
    )
    if stock:
        config = ak.read_config(model, classes=len(data.class_names))
        lines = config.origin.lines(config.detector, config.classes, from_scratch)
    else:
        # The model tells anchorkit its strides, its thresholds and the sizes that it trains at.
        result = ak.tune(as_boxes(data), model, classes_from_data=True, from_scratch=from_scratch)
        print(f"Verdict: {result.verdict}. {result.reason}\n")
        lines = result.lines
    # The weights do not hold the input size either.
    sizes = f"model.transform.min_size, model.transform.max_size = {min_size}, {data.size}"
    lines = f"{sizes}\n{lines}"
    # In your own program, paste these lines here.
    exec(lines, {"model": model})
    return model, lines


def as_boxes(data: ImageData) -> ak.Boxes:
    class_id, low, high = np.split(np.concatenate(data.labels), [1, 3], axis=1)
    return ak.Boxes.from_arrays(
        np.hstack([(low + high) / 2, high - low]),
        image_wh=(data.size, data.size),
        image_index=np.repeat(np.arange(len(data)), [len(rows) for rows in data.labels]),
        class_id=class_id[:, 0].astype(int),
        class_names=data.class_names,
    )


def example(data: ImageData, index: int, device: str, mirror: bool = False) -> tuple:
    """An image and its target, as torchvision takes them. Label 0 is the background."""
    image = as_tensor(data.images[index : index + 1])[0].to(device) / 255
    rows = torch.as_tensor(data.labels[index], dtype=torch.float32, device=device)
    boxes = rows[:, 1:]
    if mirror:
        image, boxes = image.flip(2), boxes[:, [2, 1, 0, 3]]
        boxes[:, ::2] = data.size - boxes[:, ::2]
    return image, {"boxes": boxes, "labels": rows[:, 0].long() + 1}


def fine_tune(model: RetinaNet, data: ImageData, args: argparse.Namespace, device: str) -> None:
    rng = np.random.default_rng(args.seed)
    optimiser = torch.optim.AdamW(p for p in model.train().parameters() if p.requires_grad)
    for step in range(args.steps):
        warmed_up = min((step + 1) / WARM_UP_STEPS, 1)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * warmed_up * (1 - step / args.steps)
        indices = rng.integers(len(data), size=args.batch_size)
        batch = [example(data, index, device, mirror=rng.random() < 0.5) for index in indices]
        losses = model(*map(list, zip(*batch, strict=True)))
        optimiser.zero_grad()
        sum(losses.values()).backward()
        optimiser.step()
        if (step + 1) % max(args.steps // 10, 1) == 0:
            parts = "  ".join(f"{name} {loss.item():.3f}" for name, loss in losses.items())
            print(f"step {step + 1:5}  {parts}", flush=True)


@torch.no_grad()
def predict(model: RetinaNet, data: ImageData, device: str) -> list[ak.Detections]:
    model.eval()
    found = []
    for index in range(len(data)):
        (output,) = model([example(data, index, device)[0]])
        is_object = output["labels"] > 0
        kept = {name: values[is_object].cpu().numpy() for name, values in output.items()}
        found.append(ak.Detections(kept["boxes"], kept["scores"], kept["labels"] - 1))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a dataset with its images")
    parser.add_argument("--size", type=int, default=512, help="the images' long side")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    parser.add_argument("--stock-anchors", action="store_true", help="do not tune the anchors")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the weights and the lines")
    args = parser.parse_args()
    if args.size < 64 or args.batch_size < 1:
        parser.error("--size must be at least 64, and --batch-size at least 1")
    run_command(run, parser, args)


def run(args: argparse.Namespace) -> None:
    training, held_out = read_images(ak.read_boxes(args.data), args.size).split()
    torch.manual_seed(args.seed)
    model, lines = fitted_model(training, from_scratch=args.from_scratch, stock=args.stock_anchors)
    print(lines)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    fine_tune(model.to(device), training, args, device)
    if args.save:
        # The weights hold no anchors, so the lines are kept with them.
        torch.save({"state_dict": model.state_dict(), "lines": lines}, args.save)
    map50, map50_95 = mean_average_precision(predict(model, held_out, device), held_out)
    print(f"mAP50 {map50:.3f}  mAP50-95 {map50_95:.3f}")


if __name__ == "__main__":
    main()
