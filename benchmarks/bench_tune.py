"""`check` and `tune` beyond reading the data, and what a report adds to a command."""

from functools import partial

from setting import ANCHORKIT, Setting, run
from timing import best_seconds, print_table, process_cost

import anchorkit as ak
from anchorkit.cli.demo import write_demo

CONFIGS = ("yolov5/yolov5s.yaml", "darknet/yolov4.cfg")


def judging(setting: Setting) -> None:
    """The stock configs lie in `configs`, beside the data."""
    coco = setting.unpacked("coco2017-yolo")
    datasets = {
        "raccoon": ak.read_boxes(setting.unpacked("raccoon") / "raccoon" / "annotations"),
        "VOC trainval": ak.read_boxes(setting.voc_trainval),
        "COCO": ak.read_boxes(coco, image_size=(640, 480)),
    }
    configs = [ak.read_config(setting.data.parent / "configs" / name) for name in CONFIGS]
    rows = []
    for name, boxes in datasets.items():
        calls = [partial(call, boxes, config) for config in configs for call in (ak.check, ak.tune)]
        rows.append([name, f"{len(boxes):,}", *(f"{best_seconds(c, 3):.2f} s" for c in calls)])
    calls = [f"{call}, {config.path.name}" for config in configs for call in ("check", "tune")]
    print_table("Beyond reading", ["Dataset", "Boxes", *calls], rows)


def reports(setting: Setting) -> None:
    _, model = write_demo(setting.scratch)
    page = setting.scratch / "report.html"
    coco = [setting.unpacked("coco2017-yolo"), "--image-size", "640x480"]
    rows = []
    for name, data in ("VOC trainval", [setting.voc_trainval]), ("COCO", coco):
        for command in ["fit", *data], ["tune", *data, model, "--force"]:
            plain_s, _ = process_cost([ANCHORKIT, *command])
            page_s, _ = process_cost([ANCHORKIT, *command, "--report", page])
            added, size = f"{page_s - plain_s:+.2f} s", f"{page.stat().st_size / 1e3:.0f} kB"
            rows.append([f"`{command[0]}`, {name}", f"{plain_s:.2f} s", added, size])
    print_table("Reports", ["Command", "Whole process", "With --report", "Page"], rows)


PARTS = (judging, reports)

if __name__ == "__main__":
    run(PARTS, __doc__)
