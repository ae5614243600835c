"""Fits anchors, trains a tiny detector with YoloLoss, and reports its mAP.

python examples/train.py                          # generated shapes
python examples/train.py BCCD/ --flavour v3       # any dataset that read_boxes takes
torchrun --nproc-per-node 2 examples/train.py     # several processes or GPUs
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from evaluation import mean_average_precision, predict
from image_data import SCALE_JITTER, ImageData, augmented_batch, generated_shapes, read_images
from tiny_net import STRIDES, TinyNet, save

import anchorkit as ak
from anchorkit.nn import Loss, YoloLoss

LEVEL_EDGES_PX = (40, 100)  # an anchor's sqrt(w * h) decides between strides 8, 16 and 32
BLUR = 0.35  # spreads anchors that would otherwise be near twins
V4_SCALE_X_Y = {8: 1.2, 16: 1.1, 32: 1.05}
BATCH_SIZE = 8
LEARNING_RATE = 0.008


class Result(NamedTuple):
    model: TinyNet
    map50: float
    map50_95: float


def fit_head(data: ImageData, flavour: str) -> ak.Head:
    """Anchors for the boxes as augmentation leaves them, each on the level for its size."""
    rng = np.random.default_rng(0)
    wh = rng.choice(data.split()[0].box_wh_px, 20_000)
    wh = wh * rng.uniform(*SCALE_JITTER, (len(wh), 1)) * rng.lognormal(0, BLUR, wh.shape)
    classes = len(data.class_names)
    if flavour == "v2":
        return ak.Head("v2", anchors=ak.fit(wh, k=5).anchors, strides=[16], classes=classes)
    anchors = ak.fit(wh, k=9).anchors
    stride_of = np.take(STRIDES, np.digitize(np.sqrt(anchors.prod(axis=1)), LEVEL_EDGES_PX))
    strides = np.unique(stride_of)
    return ak.Head(
        flavour,
        anchors=anchors,
        strides=strides,
        masks=[np.flatnonzero(stride_of == stride) for stride in strides],
        classes=classes,
        scale_x_y=[V4_SCALE_X_Y[stride] for stride in strides] if flavour == "v4" else None,
    )


def train(
    data: ImageData,
    head: ak.Head,
    steps: int,
    seed: int = 0,
    *,
    batch_size: int = BATCH_SIZE,
    device: str = "cpu",
    verbose: bool = False,
    **loss_options: object,
) -> Result:
    """Trains on three quarters of `data` and scores on the rest.

    `seed` fixes the batches and the backbone's first weights, whatever the head. `batch_size` is
    that of all processes together.
    """
    training, held_out = data.split()
    torch.manual_seed(seed)
    model = TinyNet(head).to(device, memory_format=torch.channels_last)
    parallel = replicate(model)
    criterion = YoloLoss(head, distributed=dist.is_initialized(), **loss_options)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    for step in range(steps):
        # A linear rise over the first tenth, then a linear fall.
        progress = (step + 0.5) / steps
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(progress / 0.1, (1 - progress) / 0.9)
        optimiser.zero_grad()
        seeds = np.random.default_rng([seed, step]).integers(2**32, size=batch_size)
        loss = backward(parallel, criterion, training, seeds, seen=step * batch_size)
        optimiser.step()
        if verbose and (step + 1) % 100 == 0:
            parts = "  ".join(f"{name} {part.item():.3f}" for name, part in loss._asdict().items())
            print(f"step {step + 1:5}  {parts}", flush=True)
    return Result(model, *mean_average_precision(predict(model, held_out), held_out))


def replicate(model: TinyNet) -> torch.nn.Module:
    if not dist.is_initialized():
        return model
    # A head without the finest levels leaves the layers that lead to them unused.
    unused = min(model.head.strides) > STRIDES[0]
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)


def backward(
    model: torch.nn.Module,
    criterion: YoloLoss,
    data: ImageData,
    seeds: np.ndarray,
    seen: int,
    mixed_precision: bool = True,
) -> Loss:
    """Leaves in `model` the gradient of the loss per image. Each process takes its share."""
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    images, targets = augmented_batch(data, seeds[rank::processes])
    device = next(model.parameters()).device
    mixed_precision = mixed_precision and has_fast_bfloat16(device)
    images = images.to(device).to(torch.bfloat16 if mixed_precision else torch.float32).div_(255)
    with torch.autocast(device.type, torch.bfloat16, mixed_precision):
        loss = criterion(model(images), targets, seen=seen)
    # The processes' losses add up to the whole batch's, but their gradients will be averaged.
    (loss.total * (processes / len(seeds))).backward()
    return loss


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def join_processes() -> str:
    """Joins the other processes if torchrun started this one. Returns the device to train on."""
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    return device


def leave_processes() -> None:
    if dist.is_initialized():
        # A process that exits right after its last exchange can abort in one of gloo's threads.
        dist.barrier()
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", help="a dataset with its images (default: shapes)")
    parser.add_argument("--flavour", choices=["v2", "v3", "v4", "v5"], default="v5")
    parser.add_argument("--size", type=int, help="a multiple of 32 (default: 320; shapes 160)")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="of all processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action="store_true", help="compile the loss: for a GPU")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for tiny_net.load")
    args = parser.parse_args()
    if args.size is not None and (args.size < 64 or args.size % 32):
        parser.error(f"--size is {args.size}; expected a multiple of 32, from 64")
    if args.batch_size < int(os.environ.get("WORLD_SIZE", 1)):
        parser.error("--batch-size must give every process an image")
    run_command(run, parser, args)


def run_command(run: Callable, parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuses a bad `--save` before any training, and shows bad input without a traceback."""
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        parser.error(f"--save is {args.save}; expected a file in a folder that exists")
    try:
        run(args)
    except ak.AnchorkitError as error:
        parser.exit(2, f"error: {error}\n")


def run(args: argparse.Namespace) -> None:
    if args.data:
        data = read_images(ak.read_boxes(args.data), args.size or 320)
    else:
        data = generated_shapes(args.size or 160)
    head = fit_head(data, args.flavour)
    device = join_processes()
    leads = not dist.is_initialized() or dist.get_rank() == 0
    if leads:
        for stride, anchors in zip(head.strides, head.level_anchors, strict=True):
            print(f"stride {stride:2}:", *(f"{w:.0f},{h:.0f}" for w, h in anchors))
    options = {"batch_size": args.batch_size, "device": device, "compile": args.compile}
    result = train(data, head, args.steps, args.seed, verbose=leads, **options)
    if leads:
        print(f"mAP50 {result.map50:.3f}  mAP50-95 {result.map50_95:.3f}")
        if args.save:
            save(result.model, args.save)
    leave_processes()


if __name__ == "__main__":
    main()
