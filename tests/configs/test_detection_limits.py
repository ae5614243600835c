"""The most detections that each trainer gives for an image, and the messages for huge numbers."""

import pytest
from configs_support import FASTEST, NINE, PADDLE_BASE, saved
from tuning_support import dataset, sizes

import anchorkit as ak

RCNN = "MODEL:\n  MASK_ON: false\n"
RETINANET = "MODEL:\n  META_ARCHITECTURE: RetinaNet\n"
DETECTIONS, PROPOSALS = "TEST.DETECTIONS_PER_IMAGE", "MODEL.RPN.POST_NMS_TOPK_TEST"
KEEP = "keep_top_k of the NMS"
PORT = "anchors_mask = [[6, 7, 8], [3, 4, 5], [0, 1, 2]]\n"


def limit(folder, text, files=()):
    for name, content in {"model_data/anchors.cfg": text, **dict(files)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return ak.read_config(folder / "model_data/anchors.cfg").detector.max_detections


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (RCNN, (100, DETECTIONS)),
        (RCNN + "TEST:\n", (100, DETECTIONS)),
        (RCNN + "TEST: {DETECTIONS_PER_IMAGE: '500'}", (500, DETECTIONS)),
        (RCNN + "TEST: {DETECTIONS_PER_IMAGE: 2000}", (1000, PROPOSALS)),
        (RCNN + "TEST: {DETECTIONS_PER_IMAGE: -1}", (1000, PROPOSALS)),
        (RCNN + "  RPN: {POST_NMS_TOPK_TEST: 50}", (50, PROPOSALS)),
        (RETINANET + "TEST: {DETECTIONS_PER_IMAGE: 2000}", (2000, DETECTIONS)),
        ("MODEL:\n  META_ARCHITECTURE: ProposalNetwork\n", (1000, PROPOSALS)),
        (PADDLE_BASE, (100, KEEP)),
        (PADDLE_BASE + "BBoxPostProcess: {nms: {keep_top_k: 250}}", (250, KEEP)),
        (PADDLE_BASE + "BBoxPostProcess: {nms: {keep_top_k: -1}}", None),
    ],
)
def test_limits_in_the_config(tmp_path, text, expected):
    assert limit(tmp_path, text) == (expected and (*expected, False))


@pytest.mark.parametrize(
    ("text", "files", "expected"),
    [
        (NINE, {}, (20, "max_boxes in yolo3/model.py", True)),
        (
            NINE,
            {"yolo3/model.py": "# max_boxes=20\ndef yolo_eval(max_boxes=150): ..."},
            (150, "max_boxes in yolo3/model.py", True),
        ),
        (NINE, {"train.py": PORT, "yolo.py": "confidence = 0.5"}, None),
        (
            NINE,
            {"train.py": PORT, "yolo.py": 'd = {"max_boxes"   : 100}'},
            (100, "max_boxes in yolo.py", True),
        ),
        ("1,1, 2,2, 3,3, 4,4, 5,5", {}, (10, "max_boxes in yad2k/models/keras_yolo.py", False)),
        (FASTEST, {}, (300, "max_det in utils/utils.py", False)),
        (FASTEST, {"utils/utils.py": "max_det = 900"}, (900, "max_det in utils/utils.py", False)),
    ],
)
def test_limits_in_the_projects_code(tmp_path, text, files, expected):
    assert limit(tmp_path, text, files) == expected


def test_darknet_keeps_every_detection(tmp_path):
    assert ak.read_config(saved(tmp_path, "net.cfg")).detector.max_detections is None


@pytest.mark.slow
def test_check_is_content_once_the_named_settings_are_raised(tmp_path):
    path, crowded = saved(tmp_path, "anchors.txt"), dataset(sizes(120, 60), per_image=40)
    found = {problem.code: problem.message for problem in ak.check(crowded, path).problems}
    assert "max_boxes in yolo3/model.py" in found["detections_capped"]
    assert "max_boxes in yolo3/utils.py" in found["trainer_drops_boxes"]
    (tmp_path / "yolo3").mkdir()
    for name in ("model", "utils"):
        (tmp_path / f"yolo3/{name}.py").write_text("def f(max_boxes=40): ...")
    assert not ak.check(crowded, path).problems


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RETINANET + "  RETINANET: {NUM_CLASSES: 1000000000000}", "expected at most 1,000,000,000"),
        (RETINANET + "  RETINANET: {NUM_CLASSES: .nan}", "expected a number"),
        (RETINANET + "INPUT: {MIN_SIZE_TEST: 1000000000000}", "pixels from 1 to 16,384"),
        ("# nothing yet\n", "the file is empty"),
        ("nc: 3\ndepth_multiple: 0.33\n", "has no backbone"),
    ],
)
def test_messages_name_the_cause(tmp_path, text, message):
    with pytest.raises(ak.ConfigError, match=message):
        ak.read_config(saved(tmp_path, "model.yaml", text))
