"""Loss and gradient at 640 px and 80 classes, beside YOLOv5's ComputeLoss. Uses a GPU if found.

Both sides start from the last convolutions' outputs. YOLOv5 is also timed from the permuted copy
that its Detect layer makes of them, and the speed-up is over that, its faster time.
"""

import sys
from functools import cache, partial
from pathlib import Path

import torch
from layer_setup import (
    HAS_YOLOV5,
    beside_peer,
    coco_head,
    parse_arguments,
    race,
    random_outputs,
    random_targets,
    yolov5_layer,
)
from timing import machine, print_table, process_cost

from anchorkit.nn import YoloLoss

SIZE = 640
HYP = {"box": 0.05, "obj": 1.0, "cls": 0.5, "obj_pw": 1.0, "cls_pw": 1.0, "fl_gamma": 0.0}
GPU_STEPS = 20  # queued between two waits for the device, as in training


def inputs(n_images, per_image, device="cpu", size=SIZE):
    dtype = torch.float32 if device == "cpu" else torch.float16
    outputs = [
        torch.from_numpy(raw).to(device, dtype).repeat(n_images, 1, 1, 1).requires_grad_()
        for raw in random_outputs(coco_head("v5"), 1, size, score_logit=-4.0)
    ]
    return outputs, torch.from_numpy(random_targets(n_images, per_image)).to(device)


def step(criterion, outputs, targets):
    """Either side's criterion gives the total first."""
    with torch.autocast("cuda", enabled=targets.is_cuda):
        total = criterion(outputs, targets)[0]
    torch.autograd.grad(total, outputs)


def our_step(flavour, outputs, targets, **options):
    return partial(step, YoloLoss(coco_head(flavour), **options), outputs, targets)


def yolov5_loss(outputs):
    """Its criterion, its Detect layer, and that layer's permuted copy of the outputs."""
    from yolov5.utils.loss import ComputeLoss

    layer = yolov5_layer(coco_head("v5")).to(outputs[0].device)
    model = torch.nn.Linear(1, 1).to(outputs[0].device)
    model.model, model.hyp = [layer], {**HYP, "anchor_t": 4.0}
    permuted = [raw.detach().requires_grad_() for raw in layer(list(outputs))]
    return ComputeLoss(model), layer, permuted


def yolov5_steps(outputs, targets):
    """From the permuted copy, and from the convolutions' outputs."""
    if not HAS_YOLOV5:
        return []
    criterion, layer, permuted = yolov5_loss(outputs)
    theirs, ours = (
        criterion(permuted, targets)[0],
        YoloLoss(coco_head("v5"), **HYP)(outputs, targets)[0],
    )
    if abs(theirs / ours - 1) > 0.01:
        raise RuntimeError(f"the losses differ: YOLOv5 {theirs}, anchorkit {ours}")
    return [
        partial(step, criterion, permuted, targets),
        partial(step, lambda raw, rows: criterion(layer(list(raw)), rows), outputs, targets),
    ]


def on_cpu():
    rows = []
    for threads, n_images, per_image, size in [
        (1, 16, 29, SIZE),
        (2, 16, 29, SIZE),
        (2, 16, 500, SIZE),
        (1, 8, 7, 320),
    ]:
        torch.set_num_threads(threads)
        outputs, targets = inputs(n_images, per_image, size=size)
        ours = [our_step(flavour, outputs, targets) for flavour in ("v5", "v3", "v4")]
        floor = partial(lambda levels: [torch.zeros_like(raw) for raw in levels], outputs)
        v5, v3, v4, fill, *peer = race([*ours, floor, *yolov5_steps(outputs, targets)], seconds=2)
        rows.append(
            [
                f"{n_images} x {size} px, {per_image} boxes each, threads: {threads}",
                *beside_peer([v5, *peer]),
                f"{peer[1]:.4g}" if peer else "",
                *(f"{ms:.3g} ({ms / v5:.1f}x v5)" for ms in (v3, v4)),
                f"{fill:.3g}",
            ]
        )
    header = [
        "Batch",
        "v5",
        "YOLOv5",
        "Speed-up",
        "YOLOv5 with its copy",
        "v3",
        "v4",
        "torch.zeros",
    ]
    print_table(f"Loss and gradient on the CPU, ms ({machine()})", header, rows)


def memory():
    """Each in a process of its own, less what a process that only holds the gradient needs."""
    start = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from bench_loss import *"
    )

    @cache
    def peak_mb(*lines):
        code = "; ".join([start, "x, t = inputs(16, 500)", *lines])
        return process_cost([sys.executable, "-c", code], 1)[1]

    def row(name, run, *setup):
        base = peak_mb(*setup, "g = [torch.zeros_like(raw) for raw in x]")
        return [name, f"{peak_mb(*setup, run) - base:.0f}"]

    rows = [row(name, f"our_step({name!r}, x, t)()") for name in ("v3", "v4", "v5")]
    if HAS_YOLOV5:
        rows.append(row("YOLOv5", "step(loss, p, t)", "loss, _, p = yolov5_loss(x)"))
    print_table("Memory beyond outputs and gradient: 16 x 500 boxes", ["Loss", "MB"], rows)


def on_gpu():
    def queued(call):
        for _ in range(GPU_STEPS):
            call()
        torch.cuda.synchronize()

    rows = []
    for flavour, n_images, per_image in [
        ("v5", 16, 29),
        ("v5", 64, 29),
        ("v5", 16, 500),
        ("v3", 16, 29),
        ("v4", 16, 29),
    ]:
        torch.compiler.reset()  # or a second batch size would be compiled for any size
        outputs, targets = inputs(n_images, per_image, "cuda")
        calls = [our_step(flavour, outputs, targets, compile=switch) for switch in (False, True)]
        calls += yolov5_steps(outputs, targets)[:1] if flavour == "v5" else []
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        queued(calls[0])
        peak_mb = (torch.cuda.max_memory_allocated() - held) / 2**20
        times = race([partial(queued, call) for call in calls], seconds=3)
        eager, graph, *peer = (ms / GPU_STEPS for ms in times)
        cells = [*beside_peer([eager, *peer]), *beside_peer([graph, *peer])[::2], f"{peak_mb:.0f}"]
        rows.append([f"{flavour}, {n_images} x {per_image} boxes", *cells])
    header = ["Batch", "Eager", "YOLOv5", "Speed-up", "compile=True", "Speed-up", "Eager peak MB"]
    print_table(f"Loss and gradient on {torch.cuda.get_device_name()}, float16, ms", header, rows)


if __name__ == "__main__":
    parse_arguments(__doc__)
    on_cpu()
    memory()
    if torch.cuda.is_available():
        on_gpu()
