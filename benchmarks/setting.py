"""Where a benchmark finds its data and its peers."""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from timing import machine

import anchorkit as ak

ANCHORKIT = Path(sys.executable).with_name("anchorkit")


@dataclass(frozen=True)
class Setting:
    data: Path
    peers: Path | None
    darknet: Path | None
    scratch: Path

    def unpacked(self, name: str) -> Path:
        folder = self.scratch / name
        if not folder.exists():
            with tarfile.open(self.data / f"{name}.tar.gz") as archive:
                archive.extractall(folder, filter="data")
        return folder

    @property
    def voc_trainval(self) -> Path:
        return self.unpacked("voc2007") / "VOC2007" / "ImageSets" / "Main" / "trainval.txt"

    def sizes_at_640(self, name: str) -> np.ndarray:
        """The boxes that have an area, with each image's longest side scaled to 640."""
        arrays = np.load(self.data / "boxes" / f"{name}.npz")
        if "wh_norm" in arrays:
            return arrays["wh_norm"].astype(float) * 640
        wh = arrays["wh"] * 640 / arrays["img_wh"].max(axis=1, keepdims=True)
        return wh[(wh > 0).all(axis=1)]

    def boxes(self, name: str, share: float = 1.0, seed: int = 0) -> ak.Boxes:
        """A box set, or a random `share` of its images. COCO's sizes get made-up positions."""
        arrays, rng = (
            dict(np.load(self.data / "boxes" / f"{name}.npz")),
            np.random.default_rng(seed),
        )
        if "wh_norm" in arrays:
            wh, n = arrays["wh_norm"].astype(float) * 640, len(arrays["wh_norm"])
            arrays = {"wh": wh, "cxcy": rng.uniform(wh / 2, 640 - wh / 2), "img": np.arange(n) // 7}
            arrays |= {"img_wh": (640, 640), "cls": np.zeros(n, int), "names": np.array(["object"])}
        image_wh = np.ones((arrays["img"].max() + 1, 2))
        image_wh[arrays["img"]] = arrays["img_wh"]
        rows = (rng.random(len(image_wh)) < share)[arrays["img"]]
        return ak.Boxes.from_arrays(
            np.hstack([arrays["cxcy"], arrays["wh"]])[rows],
            image_wh=image_wh,
            image_index=arrays["img"][rows],
            class_id=arrays["cls"][rows],
            class_names=arrays["names"].tolist(),
        )

    def kmean_anchors(self, wh_px: np.ndarray, repeats: int = 1) -> tuple[float, np.ndarray]:
        """The seconds that YOLOv5's own function takes, and its nine anchors."""
        np.save(self.scratch / "wh.npy", wh_px)
        script = Path(__file__).with_name("peer_kmean_anchors.py")
        command = [self.peers, script, self.scratch / "wh.npy", str(repeats)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds, anchors = json.loads(output.splitlines()[-1])
        return seconds, np.array(anchors)


def argument_parser(description: str) -> argparse.ArgumentParser:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--peers", type=path, help="a Python with the peers of docs/benchmarks.md")
    parser.add_argument("--darknet", type=path, help="a binary of AlexeyAB's Darknet")
    return parser


@contextmanager
def setting_from(arguments: argparse.Namespace) -> Iterator[Setting]:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        yield Setting(arguments.data, arguments.peers, arguments.darknet, Path(scratch))


def run(parts: Sequence[Callable[[Setting], None]], description: str) -> None:
    """Read the command line, and run the parts that it names or else all."""
    names, parser = [part.__name__ for part in parts], argument_parser(description)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    with setting_from(arguments) as setting:
        for part in parts:
            if part.__name__ in arguments.only:
                part(setting)
