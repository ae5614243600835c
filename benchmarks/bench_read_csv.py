"""Long CSV files as whole processes. The aim is 1.5 million rows in 5 s."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from setting import Setting, run
from timing import print_table, process_cost

# Labels in fractions need a size to become pixels.
READ = "import sys, anchorkit as ak; ak.read_boxes(sys.argv[1], image_size=1024).wh"

TENSORFLOW = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
OPEN_IMAGES = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsTruncated,"
OPEN_IMAGES += "IsGroupOf,IsDepiction,IsInside\n"
ROWS_AT_ONCE = 15_000
BOXES_PER_IMAGE = 7


def tensorflow(image: int, label: int, *box: float) -> str:
    return "img_{:07}.jpg,640,480,class{},{:.0f},{:.0f},{:.0f},{:.0f}\n".format(image, label, *box)


def retinanet(image: int, label: int, *box: float) -> str:
    row = "/data/images/train/{0:07}.jpg,{2:.0f},{3:.0f},{4:.0f},{5:.0f},class{1}\n"
    return row.format(image, label, *box)


def open_images(image: int, label: int, x0: float, y0: float, x1: float, y1: float) -> str:
    box = f"{x0 / 640:.6f},{x1 / 640:.6f},{y0 / 480:.6f},{y1 / 480:.6f}"
    name = f"{image * 0x9E3779B97F4A7C15 % 2**64:016x}"
    return f"{name},xclick,/m/0{label:04x},1,{box},0,1,{int(label < 4)},0,0\n"


def quoted(image: int, label: int, *box: float) -> str:
    row = '"img {:07}.jpg",640,480,"class, {}",{:.0f},{:.0f},{:.0f},{:.0f}\r\n'
    return row.format(image, label, *box)


def decimal_commas(image: int, label: int, *box: float) -> str:
    numbers = "{:.2f};{:.2f};{:.2f};{:.2f}".format(*box).replace(".", ",")
    return f"img_{image:07}.jpg;640;480;Größe {label};{numbers}\r\n"


def all_digits(image: int, label: int, *box: float) -> str:
    return "img_{:07}.jpg,640,480,class{},{},{},{},{}\n".format(image, label, *box)


def with_bad_rows(image: int, label: int, x0: float, *rest: float) -> str:
    """One row in a thousand is too long, too short, without a number, repeated or outside."""
    row = tensorflow(image, label, x0, *rest)
    if (fault := int(x0 * 1e6) % 5_000) >= 5:
        return row
    spoilt = (row[:-1] + ",1\n", row[:20] + "\n", row[:-3] + "?\n", row * 2, row[:-1] + "00\n")
    return spoilt[fault]


KINDS = {
    "TensorFlow": (TENSORFLOW, tensorflow),
    "keras-retinanet": ("", retinanet),
    "Open Images": (OPEN_IMAGES, open_images),
    "Quoted names, CRLF": (TENSORFLOW, quoted),
    "Semicolons, decimal commas, accents": (TENSORFLOW.replace(",", ";"), decimal_commas),
    "Numbers of 17 digits": (TENSORFLOW, all_digits),
    "A bad row in 1,000": (TENSORFLOW, with_bad_rows),
    "Rows in random order": (TENSORFLOW, tensorflow),
}


def lines(row: Callable[..., str], n_rows: int, shuffled: bool) -> Iterator[str]:
    rng = np.random.default_rng(0)
    images = rng.integers(n_rows // BOXES_PER_IMAGE, size=n_rows)
    for block in np.array_split(images if shuffled else np.sort(images), n_rows // ROWS_AT_ONCE):
        low = rng.uniform(0, (630, 470), (len(block), 2))
        box = np.hstack([low, rng.uniform(low + 4, (640, 480))])
        labels = rng.integers(80, size=len(block))
        yield "".join(map(row, block.tolist(), labels.tolist(), *box.T.tolist()))


def write(path: Path, kind: str, n_rows: int) -> None:
    header, row = KINDS[kind]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(header)
        file.writelines(lines(row, n_rows, shuffled="random" in kind))


def measure(setting: Setting, kind: str, n_rows: int) -> list[str]:
    path = setting.scratch / "boxes.csv"
    write(path, kind, n_rows)
    ours_s, ours_mb = process_cost([sys.executable, "-c", READ, path], 2)
    path.unlink()
    return [kind, f"{n_rows:,}", f"{ours_s:.2f} s", f"{ours_mb:,.0f} MB"]


def long_csv(setting: Setting) -> None:
    files = [("TensorFlow", 150_000), ("TensorFlow", 15_000_000), *((k, 1_500_000) for k in KINDS)]
    header = ["File", "Rows", "Time", "Memory"]
    print_table("Long CSV files, whole process", header, [measure(setting, *f) for f in files])


PARTS = (long_csv,)

if __name__ == "__main__":
    run(PARTS, __doc__)
