"""Raw heads to detections, on one core: beside the trainers' own functions, and in every layout."""

import json
import tracemalloc
from functools import partial
from importlib.util import find_spec

import numpy as np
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
from timing import machine, print_table

import anchorkit as ak
from anchorkit.geometry.arrays import sigmoid

IMAGE_WH = (768, 576)


def scene(head, n_images, size, objects=8):
    """Outputs in which the slots that match a few objects are sure of them."""
    outputs, targets = random_outputs(head, n_images, size), random_targets(n_images, objects)
    found = head.encode(targets, size)
    for i, class_id in enumerate(targets[found.target, 1].astype(int)):
        first = found.anchor[i] * (5 + head.classes)
        fields = outputs[found.level[i]][found.image[i], first:, found.row[i], found.column[i]]
        fields[:4], fields[4], fields[5 + class_id] = found.raw[i], 2 + i % 7 / 7, 3
    return outputs


def real_dog(data):
    path = data and data / ".." / "layer" / "golden" / "real_dog.npz"
    if path and path.is_file():
        file = np.load(path)
        shape = {key: file[key] for key in ("anchors", "strides", "masks")}
        settings = json.loads(str(file["meta"]))["detect"]
        head = ak.Head("v4", classes=80, **shape)
        yield "real_dog, 320 px", head, [file["raw_0"], file["raw_1"]], 320, settings


def cases(data):
    yield from real_dog(data)
    v5, v3, one_class = coco_head("v5"), coco_head("v3"), coco_head("v3", classes=1)
    yield "640 px, 8 objects", v5, scene(v5, 1, 640), 640, {}
    yield "The same, batch 16", v5, scene(v5, 16, 640), 640, {}
    yield "1920 px, 100 objects", v5, scene(v5, 1, 1920, objects=100), 1920, {}
    low = {"conf_thresh": 0.001, "nms_thresh": 0.6, "multi_label": True}
    yield "Threshold 0.001, best 300", v5, random_outputs(v5, 1, 640, -5.7), 640, low
    low |= {"max_det": None}
    yield "Threshold 0.001, all", v3, random_outputs(v3, 1, 640, -5.8), 640, low
    yield "The same, one class", one_class, random_outputs(one_class, 1, 640, -2.0), 640, low


def yolov5_detect(head, outputs, size, settings):
    import torch
    from yolov5.utils.general import non_max_suppression, scale_boxes

    torch.set_num_threads(1)
    layer, tensors = yolov5_layer(head).eval(), [torch.from_numpy(raw) for raw in outputs]

    @torch.inference_mode()
    def detect():
        for boxes in non_max_suppression(
            layer(list(tensors))[0],
            settings.get("conf_thresh", 0.25),
            settings.get("nms_thresh", 0.45),
            multi_label=settings.get("multi_label", False),
            max_det=settings.get("max_det", 300),
        ):
            scale_boxes((size, size), boxes[:, :4], IMAGE_WH[::-1])

    return detect


def peak_mb(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def against_yolov5(data):
    rows = []
    for name, head, outputs, size, settings in cases(data):
        ours = partial(head.detect, outputs, image_wh=IMAGE_WH, **settings)
        peer = [yolov5_detect(head, outputs, size, settings)] if HAS_YOLOV5 else []
        scores = head.decode(outputs)[..., 4:]
        candidates = (scores[..., :1] * scores[..., 1:] > settings.get("conf_thresh", 0.25)).sum()
        counts = f"{candidates:,}", f"{sum(map(len, ours())):,}"
        rows.append([name, *counts, *beside_peer(race([ours, *peer])), f"{peak_mb(ours):.1f}"])
    header = ["Case", "Candidates", "Kept", "anchorkit, ms", "YOLOv5, ms", "Speed-up", "Peak MB"]
    print_table(f"`detect` ({machine()})", header, rows)


def deployed_forms(head, outputs):
    def moved(arrays, *axes):
        split = [raw.reshape(1, 3, -1, *raw.shape[2:]) for raw in arrays]
        return [np.ascontiguousarray(raw.transpose(axes)) for raw in split]

    def nhwc(arrays):
        return [np.ascontiguousarray(raw.transpose(0, 2, 3, 1)) for raw in arrays]

    activated = [sigmoid(raw) for raw in outputs]
    uint8 = [np.round(level * 255).astype(np.uint8) for level in activated]
    int8 = [np.round(raw * 8).clip(-128, 127).astype(np.int8) for raw in outputs]
    float16, nahwc = [raw.astype(np.float16) for raw in outputs], moved(outputs, 0, 1, 3, 4, 2)
    yield "NCHW", outputs, {}
    yield "NCHW, activated", activated, {"activated": True}
    yield "NCHW, float16", float16, {}
    yield "NCHW, int8", int8, {"quantization": [(1 / 8, 0)] * 3}
    yield "NHWC", nhwc(outputs), {}
    yield "NHWC, float16", nhwc(float16), {}
    yield (
        "NHWC, uint8, activated",
        nhwc(uint8),
        {"quantization": [(1 / 255, 0)] * 3, "activated": True},
    )
    yield "(N, A, H, W, 5+C)", nahwc, {}
    yield "(A, H*W, 5+C)", [raw.reshape(3, -1, 85) for raw in nahwc], {"input_size": 640}
    yield "Decoded rows", np.ascontiguousarray(head.decode(outputs)), {"input_size": 640}


def by_layout():
    head = coco_head("v5")
    forms = list(deployed_forms(head, scene(head, 1, 640)))
    calls = [partial(head.detect, raw, image_wh=IMAGE_WH, **options) for _, raw, options in forms]
    times = race(calls, seconds=3)
    rows = [
        [form[0], f"{ms:.3f}", f"{ms / times[0]:.2f}"]
        for form, ms in zip(forms, times, strict=True)
    ]
    print_table("`detect` by layout: 640 px, 8 objects", ["Outputs", "ms", "Over NCHW"], rows)


def real_levels(data, size, n_images=8):
    """YOLOv8n's `Detect` layer, and its joined levels for each of the first photographs."""
    import io
    import tarfile

    import torch
    from PIL import Image
    from ultralytics.data.augment import LetterBox

    saved = torch.load(data / ".." / "trained" / "yolov8n.pt", weights_only=False)
    network, images = saved["model"].float().eval(), []
    with tarfile.open(data / "coco128val.tar.gz") as archive, torch.inference_mode():
        for name in sorted(each for each in archive.getnames() if each.endswith(".jpg"))[:n_images]:
            image = Image.open(io.BytesIO(archive.extractfile(name).read())).convert("RGB")
            pixels = torch.from_numpy(LetterBox(size)(image=np.asarray(image)))
            raw = network(pixels.permute(2, 0, 1)[None] / 255)[1]
            flat = torch.cat([raw["boxes"], raw["scores"]], 1)
            levels = flat.split([each[0, 0].numel() for each in raw["feats"]], 2)
            grids = [each.shape[2:] for each in raw["feats"]]
            images.append(
                [x.unflatten(2, grid).contiguous() for x, grid in zip(levels, grids, strict=True)]
            )
    return network.model[-1], images


def ultralytics_rows(layer, levels):
    import torch

    boxes, scores = torch.cat([level.flatten(2) for level in levels], 2).split([64, 80], 1)
    return layer._inference({"boxes": boxes, "scores": scores, "feats": levels})


def ultralytics_detect(layer, outputs, size, settings):
    """`outputs` are a list of levels, or rows."""
    import torch
    import torchvision  # noqa: F401  (Ultralytics uses its faster NMS only if this is imported)
    from ultralytics.utils.nms import non_max_suppression
    from ultralytics.utils.ops import scale_boxes

    @torch.inference_mode()
    def detect():
        rows = ultralytics_rows(layer, outputs) if isinstance(outputs, list) else outputs
        (boxes,) = non_max_suppression(
            rows, settings["conf_thresh"], 0.7, multi_label=settings["multi_label"]
        )
        scale_boxes((size, size), boxes[:, :4], IMAGE_WH[::-1])

    return detect


def against_ultralytics(data):
    import torch

    torch.set_num_threads(1)
    head, table = ak.Head("v8", strides=[8, 16, 32], classes=80), []
    for size in 640, 320:
        layer, levels = real_levels(data, size)
        with torch.inference_mode():
            rows = [ultralytics_rows(layer, each) for each in levels]
        for name, images in ("Raw levels", levels), ("Rows", rows):
            arrays = [
                [x.numpy() for x in each] if images is levels else each.numpy() for each in images
            ]
            decoded = [head.decode(each, input_size=size).swapaxes(1, 2) for each in arrays]
            error = f"{abs(np.array(decoded) - np.array(rows)).max():.1e}"
            for conf_thresh in 0.25, 0.001:
                settings = {"conf_thresh": conf_thresh, "multi_label": conf_thresh < 0.25}
                ours = partial(head.detect, image_wh=IMAGE_WH, input_size=size, **settings)
                times = [
                    race([partial(ours, own), ultralytics_detect(layer, each, size, settings)], 0.4)
                    for own, each in zip(arrays, images, strict=True)
                ]
                table.append([name, size, conf_thresh, *beside_peer(np.mean(times, axis=0)), error])
    header = ["Outputs", "Input", "Confidence", "anchorkit, ms", "Ultralytics, ms", "Speed-up"]
    header.append("Largest difference in decoding")
    print_table(f"`detect` for YOLOv8n, an image ({machine()})", header, table)


if __name__ == "__main__":
    data = parse_arguments(__doc__).data
    against_yolov5(data)
    if data and find_spec("ultralytics"):
        against_ultralytics(data)
    by_layout()
