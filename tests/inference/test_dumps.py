from pathlib import Path

import numpy as np
import pytest
from models_support import FIELDS, INPUT_WH, RED_SQUARE_BOX, raw_outputs, write_yaml
from PIL import Image

import anchorkit as ak
from anchorkit.inference import detect_files
from anchorkit.models import saved_outputs

KERAS = Path(__file__).parent / "wild" / "decode-with-anchors-file"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def except_wh(level):
    is_wh = np.isin(np.arange(level.shape[1]) % FIELDS, [2, 3]).reshape(-1, 1, 1)
    return np.where(is_wh, level, sigmoid(level))


@pytest.fixture
def save(tmp_path):
    def save(arrays):
        np.savez(tmp_path / "out.npz", *arrays)
        return tmp_path / "out.npz"

    return save


def boxes(run):
    return run.found[0].detections.xyxy


@pytest.mark.parametrize(
    ("change", "layout", "activated"),
    [
        (lambda x: x, "nchw", False),
        (lambda x: x[0].astype(">f2"), "nchw", False),
        (lambda x: sigmoid(x).transpose(0, 2, 3, 1), "nhwc", True),
        (except_wh, "nchw", "except_wh"),
        (lambda x: x.reshape(3, FIELDS, -1).transpose(0, 2, 1), "nasc", False),
    ],
)
@pytest.mark.parametrize("classes", [2, 80])
def test_layout_and_sigmoid_are_found(save, image, yaml, change, layout, activated, classes):
    path = save(map(change, raw_outputs()[::-1]))
    run = detect_files(path, image, config=write_yaml(yaml, classes=classes), size=INPUT_WH)
    assert (run.layout, run.activated) == (layout, activated)
    np.testing.assert_allclose(boxes(run), [RED_SQUARE_BOX], atol=1e-3)


def test_a_file_for_each_output_and_no_image(tmp_path, yaml):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path, output in zip(paths, raw_outputs(), strict=True):
        np.save(path, output)
    np.testing.assert_allclose(boxes(detect_files(paths, config=yaml)), [[39, 21, 49, 35]])


def test_quantised_outputs(save, image, yaml):
    pairs = [(0.125, 5), (0.25, -20)]
    path = save((x / s + z).astype(np.int8) for x, (s, z) in zip(raw_outputs(), pairs, strict=True))
    run = detect_files(path, image, config=yaml, quantization=pairs)
    np.testing.assert_allclose(boxes(run), [RED_SQUARE_BOX])
    with pytest.raises(ak.AnchorkitError, match="pass quantization"):
        detect_files(path, config=yaml)


@pytest.mark.parametrize("as_fractions", [False, True])
def test_decoded_rows_need_no_anchors_but_the_right_size(save, image, yaml, as_fractions):
    rows = np.array(ak.read_config(yaml).head.decode(raw_outputs()))
    rows[..., :4] /= np.tile(INPUT_WH, 2) if as_fractions else 1
    path = save([rows, *raw_outputs()])
    run = detect_files(path, image, size=INPUT_WH)
    np.testing.assert_allclose(boxes(run), [RED_SQUARE_BOX], atol=1e-3)
    with pytest.raises(ak.AnchorkitError, match=r"360 rows.*pass the size"):
        detect_files(path, image, config=yaml)


def test_decoded_rows_of_another_size_or_kind(save, image, yaml):
    rows = np.array(ak.read_config(yaml).head.decode(raw_outputs()))
    with pytest.raises(ak.AnchorkitError, match="about 98x62 pixels, not an input of 640x640"):
        detect_files(save([rows]), image)
    scores = np.random.default_rng(0).uniform(0, 0.01, (1, 360, 80))
    with pytest.raises(ak.AnchorkitError, match="the size that the model ran at, and decoded rows"):
        detect_files(save([scores]), image)


def test_a_sigmoid_applied_twice(save, yaml):
    rng = np.random.default_rng(0)
    path = save(sigmoid(sigmoid(rng.normal(x))) for x in raw_outputs())
    with pytest.raises(ak.AnchorkitError, match="applied twice"):
        detect_files(path, config=yaml)


def test_a_batch_takes_its_own_images(save, image, yaml):
    path = save(np.concatenate([x - 20, x]) for x in raw_outputs())
    run = detect_files(path, [image, image], config=yaml)
    assert [len(found.detections) for found in run.found] == [0, 1]
    with pytest.raises(ak.AnchorkitError, match="batch of 2"):
        detect_files(path, image, config=yaml)


@pytest.mark.parametrize("name", ["source", "images", "config", "names", "output"])
def test_an_argument_that_is_not_a_path(save, name):
    with pytest.raises(ak.AnchorkitError, match=f"{name} is a float; expected a path"):
        detect_files(**{"source": save(raw_outputs()), name: 1.5})


def test_boxes_are_drawn_from_python(save, image, yaml, tmp_path):
    run = detect_files(save(raw_outputs()), image, config=yaml, output=tmp_path / "drawn")
    assert run.drawn == (tmp_path / "drawn" / "red.png",)
    with Image.open(run.drawn[0]) as drawing:
        assert drawing.getpixel(RED_SQUARE_BOX[2:]) != (0, 0, 0)


def test_a_pickle_is_never_loaded(tmp_path, yaml):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    np.save(tmp_path / "out.npy", np.array([Trap()]))
    with pytest.raises(ak.ModelError, match="never loaded"):
        detect_files(tmp_path / "out.npy", config=yaml)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.zeros(2016)], "reshape"),
        ([np.full((1, 21, 8, 12), np.nan)], "NaN"),
        ([np.array([["a"]])], "other than arrays of numbers"),
        ([], "1 to 64 tensors"),
        ([np.zeros((1000, 1000))], "at most"),
    ],
)
def test_bad_dumps(save, yaml, monkeypatch, arrays, message):
    monkeypatch.setattr(saved_outputs, "MAX_BYTES", 1 << 20)
    with pytest.raises(ak.ModelError, match=f"out.npz: .*{message}"):
        detect_files(save(arrays), config=yaml)


def test_a_dump_that_is_cut_short(save, yaml):
    path = save(raw_outputs())
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ak.ModelError, match="cut short"):
        detect_files(path, config=yaml)


def test_names_as_people_save_them(save, yaml, tmp_path):
    names = tmp_path / "obj.names"
    names.write_bytes("\ufeffcat \r\nbig dög\r\n\r\n".encode())
    run = detect_files(save(raw_outputs()), config=yaml, names=names)
    assert run.class_names == ("cat", "big dög")
    names.write_text("cat")
    with pytest.raises(ak.AnchorkitError, match="1 names for 2 classes"):
        detect_files(save(raw_outputs()), config=yaml, names=names)


def test_an_anchors_file_without_classes():
    run = detect_files(KERAS / "outputs.npz", config=KERAS / "yolo_anchors.txt")
    assert (run.input_size, run.class_names, len(boxes(run))) == ((416, 416), ("0",), 1)


@pytest.mark.parametrize("classes", [1, 2, 8, 80])
@pytest.mark.parametrize("channels_last", [False, True])
def test_keras_yolo3_decodes_as_v3_and_letterboxes(save, image, classes, channels_last):
    outputs = [np.full((1, 3 * (5 + classes), n, n), -9, np.float32) for n in (13, 26, 52)]
    outputs[2][0, :5, 20, 10] = 0, 0, np.log(2), 0, 9  # the anchor 11x14, twice as wide
    outputs[2][0, 4 + classes, 20, 10] = 9
    path = save(x.transpose(0, 2, 3, 1) if channels_last else x for x in outputs)
    run = detect_files(path, image, config=KERAS / "yolo_anchors.txt")
    assert run.found[0].detections.class_id.tolist() == [classes - 1]
    # The 192x96 image covers 416x208 pixels of the input, below 104 of padding.
    in_input = np.array([84 - 11, 164 - 7, 84 + 11, 164 + 7])
    np.testing.assert_allclose(boxes(run), [(in_input - [0, 104] * 2) * 192 / 416], atol=1e-3)


def test_outputs_that_fit_no_class_count(save):
    path = save(np.zeros((1, n, n, 20)) for n in (13, 26, 52))
    with pytest.raises(ak.ConfigError, match="fit none or several"):
        detect_files(path, config=KERAS / "yolo_anchors.txt")


def test_rows_of_a_wide_input_are_not_taken_for_a_square_one(tmp_path):
    head = ak.Head("v8", strides=[8, 16, 32], classes=2, reg_max=1)
    levels = [np.full((1, 6, 160 // s, 640 // s), -9, np.float32) for s in head.strides]
    for level in levels:
        level[:, :4] = 1
    np.save(path := tmp_path / "rows.npy", head.decode(levels).swapaxes(1, 2))
    assert detect_files(path, size=(640, 160)).input_size == (640, 160)
    with pytest.raises(ak.AnchorkitError, match="about 640x160 pixels, not an input of 320x320"):
        detect_files(path)


def test_64_classes_before_their_boxes_are_refused():
    head = ak.Head("v8", strides=[32], classes=64)
    boxes, scores = np.zeros((1, 64, 2, 3)), np.full((1, 64, 2, 3), -10.0)
    assert len(head.detect([boxes, scores])[0]) == 0
    with pytest.raises(ak.AnchorkitError, match="the boxes must come first"):
        head.detect([scores, boxes])
