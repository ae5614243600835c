"""Writes the same made-up boxes in every format, for the tests and the reading benchmark."""

import io
import json
import os
from typing import NamedTuple

import numpy as np
from PIL import Image

NAMES = ("bus", "car", "van")
IMAGE_SIZES = ((640, 480), (320, 500), (800, 400))


class LabelledImage(NamedTuple):
    stem: str
    wh: tuple
    boxes: list
    """(class, xmin, ymin, xmax, ymax) in pixels; no two are equal."""

    @property
    def name(self):
        return f"{self.stem}.jpg"

    def xywh(self):
        return [(c, x0, y0, x1 - x0, y1 - y0) for c, x0, y0, x1, y1 in self.boxes]


def random_images(seed, n_images, most_boxes=6, step=1):
    """Corners are multiples of `step`. The first image has a box; others may have none."""
    rng = np.random.default_rng(seed)
    pictures = []
    for i in range(n_images):
        wh = IMAGE_SIZES[rng.integers(len(IMAGE_SIZES))]
        n = rng.integers(i == 0, most_boxes + 1)
        low = rng.integers(0, np.subtract(wh, 8) // step, (n, 2)) * step
        high = low + step * rng.integers(4 // step, (wh - low) // step + 1)
        rows = zip(
            rng.integers(len(NAMES), size=n).tolist(), np.hstack([low, high]).tolist(), strict=True
        )
        pictures.append(
            LabelledImage(f"img_{i:06}", wh, [*dict.fromkeys((c, *b) for c, b in rows)])
        )
    return pictures


def sorted_cxcywh(pictures):
    boxes = [[x + w / 2, y + h / 2, w, h] for p in pictures for _, x, y, w, h in p.xywh()]
    return np.array(sorted(boxes))


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # overwriting makes some file systems wait for the disk
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jpeg(wh):
    buffer = io.BytesIO()
    Image.new("L", wh).save(buffer, "JPEG")
    return buffer.getvalue()


def write_images(folder, pictures, ending=".jpg"):
    """Blank pictures. Those of one size share their bytes on disk."""
    first = {}
    for i, picture in enumerate(pictures):
        path, key = folder / f"{picture.stem}{ending}", (picture.wh, i // 1000)
        if key in first:
            os.link(first[key], path)
        else:
            first[key] = save(path, jpeg(picture.wh))


def _per_image(folder, suffix, text):
    def write(root, pictures):
        for picture in pictures:
            save(root / folder / f"{picture.stem}{suffix}", text(picture))
        return root / folder

    return write


def _one_file(name, text):
    return lambda root, pictures: save(root / name, text(pictures))


def _lines(rows, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def _diamond(x, y, w, h):
    """A polygon whose hull is the box."""
    return [(x + w / 2, y), (x + w, y + h / 2), (x + w / 2, y + h), (x, y + h / 2)]


def _fractions(picture, points):
    return [
        f"{value / side:.6f}" for xy in points for value, side in zip(xy, picture.wh, strict=True)
    ]


def voc(p):
    objects = "".join(
        f"\t<object>\n\t\t<name>{NAMES[c]}</name>\n\t\t<pose>Unspecified</pose>\n"
        f"\t\t<difficult>0</difficult>\n\t\t<bndbox>\n\t\t\t<xmin>{x0}</xmin>\n"
        f"\t\t\t<ymin>{y0}</ymin>\n\t\t\t<xmax>{x1}</xmax>\n\t\t\t<ymax>{y1}</ymax>\n"
        "\t\t</bndbox>\n\t</object>\n"
        for c, x0, y0, x1, y1 in p.boxes
    )
    size = "<width>{}</width><height>{}</height><depth>3</depth>".format(*p.wh)
    head = f"<annotation>\n\t<filename>{p.name}</filename>\n\t<size>{size}</size>\n"
    return f"{head}{objects}</annotation>\n"


def yolo(p):
    return _lines(
        (c, *_fractions(p, [(x + w / 2, y + h / 2), (w, h)])) for c, x, y, w, h in p.xywh()
    )


def _yolo_seg(p):
    return _lines((c, *_fractions(p, _diamond(*box))) for c, *box in p.xywh())


def _yolo_pose(p):
    keypoints = [
        [" ".join(_fractions(p, [xy])) + " 2" for xy in _diamond(*b)] for _, *b in p.xywh()
    ]
    return _lines((box, *more) for box, more in zip(yolo(p).splitlines(), keypoints, strict=True))


def _kitti(p):
    return _lines(
        (NAMES[c], 0.0, 0, -1.5, *box, 1.5, 1.6, 3.9, -2, 1, 30, 0.1) for c, *box in p.boxes
    )


def _dota(p):
    rows = ((*np.ravel(_diamond(*box)).tolist(), NAMES[c], 0) for c, *box in p.xywh())
    return "imagesource:made-up\ngsd:0.5\n" + _lines(rows)


def _labelme(p):
    shapes = [
        {"label": NAMES[c], "points": [box[:2], box[2:]], "shape_type": "rectangle", "flags": {}}
        for c, *box in p.boxes
    ]
    sizes = {"imageWidth": p.wh[0], "imageHeight": p.wh[1]}
    return json.dumps({"shapes": shapes, "imagePath": p.name, "imageData": None, **sizes}, indent=2)


def coco(pictures):
    images = [
        {"id": i, "file_name": p.name, "width": p.wh[0], "height": p.wh[1]}
        for i, p in enumerate(pictures)
    ]
    boxes = [(i, c, box) for i, p in enumerate(pictures) for c, *box in p.xywh()]
    annotations = [
        {"id": n, "image_id": i, "category_id": c + 1, "bbox": b, "area": b[2] * b[3], "iscrowd": 0}
        for n, (i, c, b) in enumerate(boxes)
    ]
    categories = [{"id": i, "name": name} for i, name in enumerate(NAMES, 1)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def _cvat(pictures):
    box = '  <box label="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}" z_order="0"/>\n'
    images = "".join(
        f' <image id="{i}" name="{p.name}" width="{p.wh[0]}" height="{p.wh[1]}">\n'
        + "".join(box.format(NAMES[c], *corners) for c, *corners in p.boxes)
        + " </image>\n"
        for i, p in enumerate(pictures)
    )
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{images}</annotations>\n'


def _labelstudio(pictures):
    def result(p, c, box):
        percent = (np.multiply(box, 100) / (*p.wh, *p.wh)).tolist()
        value = dict(zip(("x", "y", "width", "height"), percent, strict=True))
        value |= {"rotation": 0, "rectanglelabels": [NAMES[c]]}
        return {"original_width": p.wh[0], "original_height": p.wh[1], "value": value}

    tasks = [
        {
            "id": i,
            "data": {"image": f"/data/upload/1/{p.name}"},
            "annotations": [{"result": [result(p, c, box) for c, *box in p.xywh()]}],
        }
        for i, p in enumerate(pictures)
    ]
    return json.dumps(tasks)


def _createml(pictures):
    def annotation(c, x, y, w, h):
        box = {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}
        return {"label": NAMES[c], "coordinates": box}

    return json.dumps(
        [{"image": p.name, "annotations": [annotation(*box) for box in p.xywh()]} for p in pictures]
    )


def _via(pictures):
    def region(c, x, y, w, h):
        shape = {"name": "rect", "x": x, "y": y, "width": w, "height": h}
        return {"shape_attributes": shape, "region_attributes": {"label": NAMES[c]}}

    files = [{"filename": p.name, "regions": [region(*box) for box in p.xywh()]} for p in pictures]
    return json.dumps({file["filename"]: file for file in files})


def tensorflow_csv(pictures):
    rows = ((p.name, *p.wh, NAMES[c], *box) for p in pictures for c, *box in p.boxes)
    return "filename,width,height,class,xmin,ymin,xmax,ymax\n" + _lines(rows, ",")


def _retinanet_csv(pictures):
    return _lines(((p.name, *box, NAMES[c]) for p in pictures for c, *box in p.boxes), ",")


def _open_images_csv(pictures):
    def row(p, c, box):
        x0, y0, x1, y1 = _fractions(p, [box[:2], box[2:]])
        return p.name, "xclick", NAMES[c], 1, x0, x1, y0, y1, 0, 0, 0, 0, 0

    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,"
    header += "IsOccluded,IsTruncated,IsGroupOf,IsDepiction,IsInside\n"
    return header + _lines((row(p, c, box) for p in pictures for c, *box in p.boxes), ",")


def _keras(pictures):
    return _lines(
        (f"images/{p.name}", *(",".join(map(str, (*box, c))) for c, *box in p.boxes))
        for p in pictures
    )


def _widerface(pictures):
    def faces(p):
        return _lines((*box, 0, 0, 0, 0, 0, 0) for _, *box in p.xywh()) or "0 " * 10 + "\n"

    return "".join(f"{p.name}\n{len(p.boxes)}\n{faces(p)}" for p in pictures)


# By a name whose first word is the format's. Each takes a folder and returns the path to read.
WRITERS = {
    "voc": _per_image("Annotations", ".xml", voc),
    "yolo": _per_image("labels", ".txt", yolo),
    "yolo polygons": _per_image("labels", ".txt", _yolo_seg),
    "yolo poses": _per_image("labels", ".txt", _yolo_pose),
    "coco": _one_file("instances.json", coco),
    "cvat": _one_file("annotations.xml", _cvat),
    "labelme": _per_image("labels", ".json", _labelme),
    "labelstudio": _one_file("project.json", _labelstudio),
    "createml": _one_file("annotations.json", _createml),
    "via": _one_file("via.json", _via),
    "csv TensorFlow": _one_file("boxes.csv", tensorflow_csv),
    "csv keras-retinanet": _one_file("boxes.csv", _retinanet_csv),
    "csv Open Images": _one_file("boxes.csv", _open_images_csv),
    "keras": _one_file("boxes.txt", _keras),
    "kitti": _per_image("label_2", ".txt", _kitti),
    "dota": _per_image("labelTxt", ".txt", _dota),
    "visdrone": _per_image(
        "annotations", ".txt", lambda p: _lines(((*b, 1, c + 1, 0, 0) for c, *b in p.xywh()), ",")
    ),
    "widerface": _one_file("faces.txt", _widerface),
    "deeppcb": _per_image("images_not", ".txt", lambda p: _lines((*b, c + 1) for c, *b in p.boxes)),
}


def write_dataset(kind, root, pictures):
    """Labels and images."""
    write_images(root / "images", pictures, "_test.jpg" if kind == "deeppcb" else ".jpg")
    return WRITERS[kind](root, pictures)
