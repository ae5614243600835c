"""`anchorkit demo`, on a made-up dataset: parts and flaws on 1280x960 photographs."""

from __future__ import annotations

import json
import shlex
import tempfile
from pathlib import Path
from typing import Any

import click

import anchorkit as ak
from anchorkit.cli import options
from anchorkit.errors import AnchorkitError

_IMAGE_WH = (1280, 960)
_IMAGES = 300
_USUAL_WH_PX = {"bolt": (36, 36), "crack": (280, 26), "pipe": (50, 420), "panel": (460, 210)}
_MODEL = """\
# A small three-level model in YOLOv5's format, with the stock COCO anchors.
nc: 4
depth_multiple: 1.0
width_multiple: 1.0
anchors:
  - [10,13, 16,30, 33,23]  # stride 8
  - [30,61, 62,45, 59,119]  # stride 16
  - [116,90, 156,198, 373,326]  # stride 32
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 1, Conv, [256, 3, 2]]
head:
  - [[2, 3, 4], 1, Detect, [nc, anchors]]
"""


@click.command("demo")
@click.argument("folder", required=False, type=options.PATH)
def command(folder: Path | None) -> None:
    """Try plan, check, tune and eval on generated data.

    The files go into FOLDER, which must be new or empty, or else into a temporary folder.
    """
    folder = folder or Path(tempfile.mkdtemp(prefix="anchorkit-demo-"))
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise AnchorkitError(f"{folder} is not empty; name a new folder")
    labels, model = write_demo(folder)
    report = folder / "report.html"
    _run("plan", labels, model)
    _run("check", labels, model)
    _run("tune", labels, model, "-o", folder / "tuned.yaml", "--report", report)
    click.echo("These predictions are made up. No model was run.")
    _run("eval", labels, _write_predictions(labels), "--size", "320")
    click.echo(f"Open the report in a browser: {report.resolve().as_uri()}")


def _run(name: str, *arguments: str | Path) -> None:
    words = list(map(str, arguments))
    click.secho(f"$ anchorkit {name} {shlex.join(words)}\n", fg="cyan", bold=True)
    click.get_current_context().find_root().command.main([name, *words], standalone_mode=False)
    click.echo()


def write_demo(folder: Path) -> tuple[Path, Path]:
    """Pascal VOC labels and a model config in `folder`, which must hold neither."""
    import numpy as np

    labels, model = folder / "labels", folder / "model.yaml"
    labels.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for i in range(_IMAGES):
        objects = "".join(_object(rng) for _ in range(1 + rng.poisson(5)))
        size = "<size><width>{}</width><height>{}</height></size>".format(*_IMAGE_WH)
        xml = f"<annotation><filename>{i:03}.jpg</filename>{size}{objects}</annotation>\n"
        (labels / f"{i:03}.xml").write_text(xml, encoding="utf-8")
    model.write_text(_MODEL, encoding="utf-8")
    return labels, model


def _write_predictions(labels: Path) -> Path:
    """COCO's results of a pretended model, which is less sure and less exact on small boxes."""
    import numpy as np

    boxes, rng = ak.read_boxes(labels), np.random.default_rng(0)
    rows = np.tile(np.arange(len(boxes)), 2)
    centre_xy, wh = np.hsplit(boxes.cxcywh[rows] + rng.normal(0, 3, (len(rows), 4)), 2)
    scores = rng.beta(wh.prod(axis=1) / 2000, 3).clip(0.001)
    # The second half are false.
    centre_xy[len(boxes) :] += wh[len(boxes) :]
    scores[len(boxes) :] = rng.beta(1, 12, len(boxes))
    results = [
        {"image_id": boxes.image_names[image], "category_id": class_id, "bbox": box, "score": score}
        for image, class_id, box, score in zip(
            boxes.image_index[rows],
            boxes.class_id[rows].tolist(),
            np.hstack([centre_xy - wh / 2, wh]).round(1).tolist(),
            scores.round(4).tolist(),
            strict=True,
        )
    ]
    path = labels.with_name("made-up-predictions.json")
    path.write_text(json.dumps(results), encoding="utf-8")
    return path


def _object(rng: Any) -> str:
    name = rng.choice(list(_USUAL_WH_PX))
    scale = rng.lognormal(0, 0.2) * rng.lognormal(0, 0.12, 2)
    wh = (scale * _USUAL_WH_PX[name]).clip(max=_IMAGE_WH).astype(int)
    low = rng.integers(_IMAGE_WH - wh, endpoint=True)
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*low, *(low + wh))
    return f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
