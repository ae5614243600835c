"""Every reader beside globox and supervision, and a very large file beside the standard library."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from setting import Setting, run
from timing import best_seconds, print_table, process_cost

from anchorkit.datasets import read_boxes

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from datasets_support import NAMES, WRITERS, random_images, write_dataset

PEERS = ("globox", "supervision")
READ = "import sys, anchorkit as ak; ak.read_boxes(sys.argv[1]).wh"


def peer_seconds(
    setting: Setting, kind: str, labels: Path, images: Path, repeats: int, peers: tuple = PEERS
) -> dict:
    if not setting.peers:
        return {}
    script = Path(__file__).with_name("bench_read_peers.py")
    command = [setting.peers, script, kind, labels, images, str(repeats), *peers]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def beside(peer_s: float | None, ours_s: float) -> str:
    return "-" if peer_s is None else f"{peer_s * 1e3:,.1f} ms ({peer_s / ours_s:.1f}x)"


def element_tree_loop(folder: Path) -> np.ndarray:
    rows = []
    for path in folder.iterdir():
        root = ElementTree.parse(path).getroot()
        size = [float(root.findtext(f"size/{side}")) for side in ("width", "height")]
        for box in root.iterfind("object/bndbox"):
            rows.append(size + [float(box.findtext(t)) for t in ("xmin", "ymin", "xmax", "ymax")])
    return np.array(rows)


def array_per_file(folder: Path) -> np.ndarray:
    arrays = [np.array(path.read_text().split(), float) for path in folder.iterdir()]
    return np.concatenate(arrays).reshape(-1, 5)


def real_sets(setting: Setting) -> None:
    voc = setting.unpacked("voc2007") / "VOC2007" / "Annotations"
    coco = setting.unpacked("coco2017-yolo") / "coco2017" / "labels" / "train2017"
    rows = []
    for work, path, loop in (
        ("VOC2007, 9,963 files", voc, element_tree_loop),
        ("COCO, 117,266 YOLO files", coco, array_per_file),
    ):
        ours_s = best_seconds(lambda path=path: read_boxes(path).wh_at(640, "stretch"))
        loop_s = best_seconds(lambda path=path, loop=loop: loop(path), 3)
        peers = peer_seconds(setting, "voc", voc, voc, 3, ("globox",)) if path == voc else {}
        cells = [beside(loop_s, ours_s), beside(peers.get("globox"), ours_s)]
        rows.append([work, f"{ours_s * 1e3:,.0f} ms", *cells])
    print_table("Reading real datasets", ["Dataset", "anchorkit", "Plain loop", "globox"], rows)


def every_format(setting: Setting, n_images: int, repeats: int) -> None:
    """The peers always open the images. So do we here, where pixel sizes are asked for."""
    images, root, rows = random_images(0, n_images, 14), setting.scratch / "generated", []
    for kind in WRITERS:
        path = write_dataset(kind, root, images)
        (root / "names.yaml").write_text(f"names: {[*NAMES]}\n")
        assert len(read_boxes(path)) == sum(len(image.boxes) for image in images)
        ours_s = best_seconds(lambda path=path: read_boxes(path).wh, repeats)
        peers = peer_seconds(setting, kind, path, root / "images", repeats)
        rows.append(
            [kind, f"{ours_s * 1e3:,.1f} ms", *(beside(peers.get(p), ours_s) for p in PEERS)]
        )
        shutil.rmtree(root)
    title = f"Reading {n_images:,} generated images with 7 boxes each, into pixels"
    print_table(title, ["Format", "anchorkit", *PEERS], rows)


def small_sets(setting: Setting) -> None:
    every_format(setting, 200, 7)


def large_sets(setting: Setting) -> None:
    every_format(setting, 2_000, 3)


def write_large_coco(path: Path, n_images: int = 118_000, n_boxes: int = 860_000) -> None:
    """With the counts of COCO's training set, and polygons that bring it to the same 450 MB."""
    rng = np.random.default_rng(0)
    polygons = [json.dumps([(rng.random(54) * 480).round(2).tolist()]) for _ in range(1000)]
    size = {"width": 640, "height": 480}
    images = [{"id": i, "file_name": f"{i:012}.jpg", **size} for i in range(n_images)]
    with path.open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for i, box in enumerate((rng.random((n_boxes, 4)) * 230 + 2).round(2).tolist()):
            file.write(
                f'{"," * bool(i)}{{"segmentation": {polygons[i % 1000]}, "iscrowd": 0, '
                f'"image_id": {i % n_images}, "bbox": {box}, "category_id": 1, "id": {i}}}'
            )
        file.write('], "categories": [{"id": 1, "name": "thing"}]}')


def large_coco(setting: Setting) -> None:
    path = setting.scratch / "instances.json"
    write_large_coco(path)
    load = "import sys, json; json.load(open(sys.argv[1]))"
    ours_s, ours_mb = process_cost([sys.executable, "-c", READ, path], 2)
    load_s, load_mb = process_cost([sys.executable, "-c", load, path], 1)
    rows = [
        ["anchorkit", f"{ours_s:.2f} s", f"{ours_mb:,.0f} MB"],
        [
            "`json.load`",
            f"{load_s:.2f} s ({load_s / ours_s:.1f}x)",
            f"{load_mb:,.0f} MB ({load_mb / ours_mb:.1f}x)",
        ],
    ]
    title = f"A COCO file of {path.stat().st_size / 1e6:.0f} MB with polygons, whole process"
    print_table(title, ["Reader", "Time", "Memory"], rows)
    path.unlink()


PARTS = (real_sets, small_sets, large_sets, large_coco)

if __name__ == "__main__":
    run(PARTS, __doc__)
