"""The fitter beside YOLOv5's `kmean_anchors`, the classic script and Darknet's `calc_anchors`."""

import sys
import tracemalloc
from pathlib import Path
from statistics import median

import numpy as np
from classic_script import k_medians
from setting import ANCHORKIT, Setting, run
from timing import best_seconds, print_table, process_cost

import anchorkit as ak

SETS = (
    *("raccoon", "bccd", "neu", "deeppcb", "voc2007_trainval", "tt100k"),
    *("sroie", "fod_a", "kitti", "widerface", "visdrone", "coco2017_train"),
)
# On more boxes the classic loop takes minutes.
CLASSIC_MAX_BOXES = 16_000


def scores(setting: Setting) -> None:
    rows = []
    for name in SETS:
        wh = setting.sizes_at_640(name)
        found = [
            [100 * ak.fit(wh, objective=objective, seed=seed).score for seed in range(10)]
            for objective in ("iou", "ratio")
        ]
        classic = [100 * ak.fit(wh, method=method).mean_iou for method in ("median", "mean")]
        cells = [f"{each[0]:.2f} ({min(each):.2f})" for each in found]
        rows.append([name, f"{len(wh):,}", *cells, *(f"{score:.2f}" for score in classic)])
    header = ["Set", "Boxes", "Mean IoU", "Ratio score", "IoU, median", "IoU, mean"]
    print_table("Scores in %, k = 9 (worst of ten seeds)", header, rows)


def yolo9000_table(setting: Setting) -> None:
    wh = ak.read_boxes(setting.voc_trainval).wh_at(640, "stretch")
    rows = []
    for method in ("euclidean", "mean", "median", "search"):
        by_k = [
            [100 * ak.fit(wh, k, method=method, seed=s).mean_iou for s in range(10)] for k in (5, 9)
        ]
        rows.append([method, *(f"{x[0]:.2f} ({min(x):.2f} to {max(x):.2f})" for x in by_k)])
    rows.append(["upper bound", *(f"{100 * ak.upper_bound(wh, k):.2f}" for k in (5, 9))])
    print_table("VOC2007 trainval, stretched (ten seeds)", ["Method", "k = 5", "k = 9"], rows)


def against_peers(setting: Setting) -> None:
    rng, kitti = np.random.default_rng(0), setting.sizes_at_640("kitti")
    sets = {name: setting.sizes_at_640(name) for name in ("raccoon", "bccd", "voc2007_trainval")}
    sets |= {f"{n:,} boxes of kitti": rng.choice(kitti, n, replace=False) for n in (50, 500, 2000)}
    _compare(setting, sets)


def against_peers_on_coco(setting: Setting) -> None:
    """A part of its own, because YOLOv5 takes minutes."""
    _compare(setting, {"coco2017_train": setting.sizes_at_640("coco2017_train")})


def _compare(setting: Setting, sets: dict[str, np.ndarray]) -> None:
    rows = []
    for name, wh in sets.items():
        ours_s = best_seconds(lambda wh=wh: ak.fit(wh), 15)
        row = [name, f"{ours_s:.3f} s, {ak.fit(wh).mean_iou:.4f}", "-", "-"]
        if setting.peers:
            peer_s, anchors = setting.kmean_anchors(wh, repeats=1 if len(wh) > 1e5 else 3)
            row[2] = f"{peer_s:.2f} s ({peer_s / ours_s:,.1f}x), {ak.mean_iou(wh, anchors):.4f}"
        if len(wh) < CLASSIC_MAX_BOXES:
            # Its time depends on the start, so take the middle one of three.
            loop_s = median(
                best_seconds(lambda s=s, wh=wh: k_medians(wh, seed=s), 1) for s in range(3)
            )
            row[3] = (
                f"{loop_s:.2f} s ({loop_s / ours_s:.1f}x), {ak.mean_iou(wh, k_medians(wh)):.4f}"
            )
        rows.append(row)
    header = ["Set", "ak.fit", "YOLOv5 kmean_anchors", "Classic loop"]
    print_table("Fitting nine anchors: time and mean IoU", header, rows)


def whole_commands(setting: Setting) -> None:
    labels = setting.unpacked("coco2017-yolo") / "coco2017" / "labels" / "train2017"
    classic = [sys.executable, Path(__file__).with_name("classic_script.py"), setting.voc_trainval]
    fit = [ANCHORKIT, "fit", "--resize", "stretch"]
    rows = []
    for work, ours, peer_name, peer in (
        ("`--help`", [ANCHORKIT, "--help"], "import numpy", [sys.executable, "-c", "import numpy"]),
        ("`fit`, VOC trainval", [*fit, setting.voc_trainval], "classic script", classic),
        ("`fit`, COCO's 117,266 files", [*fit, labels], "calc_anchors", _darknet(setting, labels)),
    ):
        ours_s, ours_mb = process_cost(ours, 5)
        row = [work, f"{ours_s:.2f} s, {ours_mb:.0f} MB", peer_name, "-"]
        if peer:
            peer_s, peer_mb = process_cost(peer, 3, setting.scratch)
            row[3] = f"{peer_s:.2f} s ({peer_s / ours_s:.1f}x), {peer_mb:.0f} MB"
        rows.append(row)
    print_table("Whole processes", ["Command", "anchorkit", "Peer", "Its cost"], rows)


def _darknet(setting: Setting, labels: Path) -> list | None:
    if not setting.darknet:
        return None
    images = "".join(f"{path.with_suffix('.jpg')}\n" for path in sorted(labels.iterdir()))
    (setting.scratch / "train.txt").write_text(images)
    (setting.scratch / "coco.data").write_text("classes = 80\ntrain = train.txt\n")
    arguments = "detector calc_anchors coco.data -num_of_clusters 9 -width 640 -height 640"
    return [setting.darknet, *arguments.split()]


def many_boxes(_setting: Setting) -> None:
    rows = []
    for millions in (1, 10, 100):
        wh = np.random.default_rng(0).standard_normal((millions * 10**6, 2), np.float32)
        np.exp(wh, out=wh)
        seconds = best_seconds(lambda wh=wh: ak.fit(wh), 2)
        tracemalloc.start()
        ak.fit(wh)
        rows.append(
            [millions, f"{seconds:.2f} s", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB"]
        )
        tracemalloc.stop()
    print_table("Boxes in memory", ["Millions", "ak.fit", "Peak beyond the input"], rows)


def other_calls(setting: Setting) -> None:
    rows = []
    for name in ("raccoon", "voc2007_trainval", "coco2017_train"):
        wh = setting.sizes_at_640(name)
        anchors, image_index = ak.fit(wh).anchors, np.arange(len(wh)) // 4
        calls = {
            "fit": lambda wh=wh: ak.fit(wh),
            "fit, ratio": lambda wh=wh: ak.fit(wh, objective="ratio"),
            "fit, median": lambda wh=wh: ak.fit(wh, method="median"),
            "sweep, k = 3 to 12": lambda wh=wh, i=image_index: ak.sweep(wh, image_index=i),
            "mean_iou": lambda wh=wh, anchors=anchors: ak.mean_iou(wh, anchors),
            "upper_bound": lambda wh=wh: ak.upper_bound(wh),
        }
        rows.append([name, *(f"{best_seconds(call, 3):.3f}" for call in calls.values())])
    print_table("Seconds for each call", ["Set", *calls], rows)


PARTS = (
    *(scores, yolo9000_table, against_peers, against_peers_on_coco),
    *(whole_commands, many_boxes, other_calls),
)

if __name__ == "__main__":
    run(PARTS, __doc__)
