"""Small configs of every trainer, and checks on what is read back."""

from operator import attrgetter

import numpy as np

from anchorkit.configs import Level, apply_edit, plan_edit, read_config

DARKNET = """\
[net]
width=64
height = 96
channels=3

[convolutional]
filters=4
size=3
stride=2
pad=1
[maxpool]
size=4
stride=4
[convolutional]
filters=4
stride=2

# coarse head
[convolutional]
filters=14
[yolo]
mask = 2,3
anchors = 4,6,  9,8,  20,30,  50,40
classes=2
num=4

[route]
layers = -3
[upsample]
[route]
layers = -1, 1
[convolutional]
filters=14 # (classes + 5) * 2
[yolo]
mask = 0,1
anchors = 4,6,  9,8,  20,30,  50,40
classes=2
num=4
jitter=.3
random=1
"""
REGION = """\
[net]
width=64
height=64
channels=3
[maxpool]
stride=16
[reorg]
stride=2
[convolutional]
filters=12
[region]
anchors = 0.5,0.75, 1.5,1.25
bias_match=1
classes=1
num=2
softmax=1
"""
YOLOV5 = """\
nc: 2  # Größe
depth_multiple: 1.0
width_multiple: 1.0
anchors:
  - [4,6, 9,8]  # fine
  - [20,30, 50,40]  # coarse

backbone:
  - [-1, 1, Focus, [8, 3]]
  - [-1, 1, nn.MaxPool2d, [2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [[5, 3], 1, Detect, [nc, anchors]]
"""
PADDLE_BASE = """\
num_classes: 2
YOLOv3Head:
  anchors: [[4, 6], [9, 8],  # fine
            [20, 30], [50, 40]]
  anchor_masks: [[2, 3], [0, 1]]
TrainReader:
  sample_transforms:
    - RandomExpand: {ratio: 2}
  batch_transforms:
    - BatchRandomResize: {target_size: [64, 128], keep_ratio: False}
    - PadBox: {num_max_boxes: 7}
    - Gt2YoloTarget:
        anchors: [[4, 6], [9, 8], [20, 30], [50, 40]]
        anchor_masks: [[2, 3], [0, 1]]
        downsample_ratios: [16, 8]
EvalReader:
  sample_transforms:
    - Resize: {target_size: [128, 128]}
"""
MMYOLO = """\
img_scale = (128, 96)
anchors = [
    [(4, 6), (9, 8)],  # Größe
    [(20, 30), (50, 40)],
]
spread = 0.25
model = dict(
    note='é', bbox_head=dict(
        type='YOLOv5Head',
        head_module=dict(num_classes=2, num_base_priors=2),
        prior_generator=dict(type='mmdet.YOLOAnchorGenerator', base_sizes=anchors, strides=[8, 16]),
        prior_match_thr=3.))
first = [dict(type='Mosaic', img_scale=img_scale)]
train_pipeline = [
    *first,
    dict(type='YOLOv5RandomAffine', scaling_ratio_range=(1 - spread, 1 + spread),
         border=(-img_scale[0] // 2, -img_scale[1] // 2)),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
"""
MMDETECTION = """\
model = dict(bbox_head=dict(type='YOLOV3Head', num_classes=2, anchor_generator=dict(
    type='YOLOAnchorGenerator', strides=[16, 8],
    base_sizes=(((20, 30), (50, 40)), ((4, 6), (9, 8))))))
train_pipeline = [dict(type='RandomResize', scale=[(64, 64), (128, 128)], keep_ratio=True)]
test_pipeline = [dict(type='Resize', scale=(128, 128), keep_ratio=True)]
"""
NINE = "4,6, 9,8, 10,12, 20,30, 50,40, 45,60, 90,80, 100,150, 200,210"
EXPERIENCOR = f"""\
{{
\t"model": {{"min_input_size": 64, "max_input_size": 128,
\t\t"anchors": [{NINE}], "labels": ["cat", "dog"]}}
}}
"""
YOLO2 = """\
{"model": {"backend": "MobileNet", "input_size": 64, "labels": ["cat", "dog"],
           "anchors": [0.5, 0.75, 1.5, 1.25]}}
"""
AXELERATE = """\
{"model": {"type": "Detector", "input_size": [224, 320], "labels": ["cat"],
           "anchors": [[[0.5, 0.5], [0.75, 0.75]],
                       [[0.1, 0.25], [0.2, 0.125]]]}}
"""
FASTEST = """\
[model-configure]
classes=2
width=64
height=96
anchor_num=2
anchors=4,6, 9,8, 20,30, 50,40
"""
SAMPLES = {
    "net.cfg": DARKNET,
    "region.cfg": REGION,
    "model.yaml": YOLOV5,
    "paddle.yml": PADDLE_BASE,
    "paddle_child.yml": "_BASE_: ['paddle.yml']\nTrainReader:\n  batch_size: 2  # small\n",
    "mmyolo.py": MMYOLO,
    "mmyolo_child.py": "_base_ = './mmyolo.py'\nmodel = dict(backbone=dict(depth=1))\n",
    "mmdet.py": MMDETECTION,
    "anchors.txt": NINE + "\n",
    "config.json": EXPERIENCOR,
    "yolo2.json": YOLO2,
    "axelerate.json": AXELERATE,
    "fastest.data": FASTEST,
    "rknn.txt": "".join(f"{float(side)}\n" for side in NINE.split(",")),
}
TWO_LEVELS = (Level(8, [[4, 6], [9, 8]]), Level(16, [[20, 30], [50, 40]]))


def saved(folder, name, text=None, *edits):
    """The path of `name` among the samples in `folder`, after each (old, new) of `edits`."""
    for sample, content in SAMPLES.items():
        if not (folder / sample).exists():
            (folder / sample).write_bytes(content.encode())
    text = SAMPLES[name] if text is None else text
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    (folder / name).write_bytes(text.encode())
    return folder / name


def tuned(path, count=None, **options):
    """The text at `path` once made-up anchors are written into it and found to read back."""
    config = read_config(path, **options)
    levels = made_up(config, count)
    apply_edit(plan_edit(config, levels))
    is_flag = config.trainer.name in ("YOLOv5", "YOLOv7", "keras-yolo3 (qqwweee)")
    assert_reads_back(config, levels, read_config(path, **(options if is_flag else {})))
    return path.read_bytes().decode(errors="replace")


def codes(config):
    return {problem.code for problem in config.problems}


def made_up(config, count=None):
    """Anchors that rise with the stride: `count` a level, or as many as each level has."""
    levels = [
        Level(
            level.stride,
            [
                [level.stride * 3 + 5 * i + 1, level.stride * 2 + 7 * i]
                for i in range(count or len(level.anchors))
            ],
        )
        for level in config.levels
    ]
    return config.trainer.anchor_list(levels).levels


def assert_reads_back(config, levels, found):
    planned = config.with_levels(levels)
    assert found.levels == planned.levels == tuple(levels), config.path
    assert np.array_equal(found.detector.anchors.wh_px, planned.detector.anchors.wh_px), config.path
    parts = "detector.anchors.masks", "detector.assigner", "detector.preprocessing.augmentation"
    values = attrgetter(*parts, "input_size", "head", "classes")
    assert values(found) == values(planned), config.path
    assert codes(found) == codes(planned), config.path
    assert codes(found) <= ({"shared_anchor"} if found.trainer.fixed_counts else set()), config.path
