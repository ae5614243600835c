import numpy as np
import pytest
from models_support import (
    ANCHORS,
    CONFIDENCE,
    RED_SQUARE_BOX,
    Graph,
    convolutions,
    decoded,
    red_square,
    write_cfg,
    write_onnx,
    write_yaml,
)
from PIL import Image

import anchorkit as ak
from anchorkit.inference import detect_files

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def assert_finds(run, box=RED_SQUARE_BOX):
    (found,) = run.found
    np.testing.assert_allclose(found.detections.xyxy, [box], atol=1e-3)
    np.testing.assert_allclose(found.detections.confidence, [CONFIDENCE], atol=1e-3)
    assert found.detections.class_id.tolist() == [1]


@pytest.mark.parametrize(
    "options",
    [{}, {"style": "v7"}, {"style": "tensorflow"}, {"dtype": np.float16}, {"batch": 2}],
    ids=str,
)
def test_a_decoded_export_needs_nothing_else(path, image, options):
    run = detect_files(write_onnx(path, names=["cat", "dog"], **options), image)
    assert_finds(run)
    assert (run.class_names, run.assumptions, run.problems) == (("cat", "dog"), (), ())


@pytest.mark.parametrize("style", ["nchw", "nahwc", "sigmoid"])
def test_a_cut_graph_takes_the_anchors_of_a_config(path, image, yaml, style):
    run = detect_files(write_onnx(path, style), image, config=yaml)
    assert_finds(run)
    assert run.activated == (style == "sigmoid")
    assert "AutoAnchor" in run.assumptions[0]
    with pytest.raises(ak.ModelError, match=r"no anchors.*as config"):
        detect_files(path, image)


def test_a_checkpoint_as_the_config(path, image, tmp_path):
    pytest.importorskip("torch")
    from models_support_torch import write_checkpoint

    checkpoint = write_checkpoint(tmp_path / "best.pt")
    run = detect_files(write_onnx(path, "nchw"), image, config=checkpoint)
    assert_finds(run)
    assert (run.class_names, run.assumptions) == (("cat", "dog"), ())
    with pytest.raises(ak.ModelError, match="only ONNX is run"):
        detect_files(checkpoint, image)


@pytest.mark.parametrize("style", ["nchw", "nahwc"])
def test_a_stock_yaml_whose_classes_the_dataset_overrode(path, image, yaml, style):
    run = detect_files(write_onnx(path, style), image, config=write_yaml(yaml, classes=80))
    assert_finds(run)
    assert "2 classes, not the config's 80" in run.assumptions[-1]


def test_the_graphs_own_anchors_beat_a_stale_config(path, image, yaml):
    run = detect_files(write_onnx(path), image, config=write_yaml(yaml, ANCHORS * 2))
    assert_finds(run)
    assert {problem.code for problem in run.problems} == {"anchors_differ"}


def test_darknet_is_taken_to_stretch_and_that_is_said(path, image, tmp_path):
    write_onnx(path, "nchw")
    red_square(xyxy=(76, 32, 100, 52)).save(tmp_path / "wide.png")
    cfg = write_cfg(tmp_path / "m.cfg")
    run = detect_files(path, tmp_path / "wide.png", config=cfg)
    assert_finds(run, [78, 31.5, 98, 52.5])
    assert "stretched" in run.assumptions[0]
    told = detect_files(path, image, config=cfg, resize="letterbox")
    stated = detect_files(path, image, config=write_cfg(cfg, net="letter_box=1"))
    for run in told, stated:
        assert (run.resize, run.assumptions) == ("letterbox", ())
        np.testing.assert_allclose(run.found[0].detections.xyxy, [RED_SQUARE_BOX], atol=1e-3)


def test_exif_orientation(path, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    red_square().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "side.png", exif=exif)
    run = detect_files(write_onnx(path), tmp_path / "side.png")
    assert_finds(run)
    assert run.found[0].image_wh == (192, 96)


@pytest.mark.parametrize("name", ["a.webp", "a.tif"])
@pytest.mark.parametrize("xmp", [b'<a tiff:Orientation="3"/>', b'<a tiff:Orientation="6"/>'])
def test_an_orientation_in_xmp_turns_nothing(path, tmp_path, name, xmp):
    red_square().save(tmp_path / name, lossless=True, xmp=xmp, tiffinfo={700: xmp})
    run = detect_files(write_onnx(path), tmp_path / name)
    assert_finds(run)
    assert run.found[0].image_wh == (192, 96)


def test_an_input_of_bytes_with_the_channels_last(path, image):
    graph = Graph()
    images = graph.Div(graph.Cast(graph.Transpose("images", perm=[0, 3, 1, 2]), to=1), 255.0)
    rows = decoded(graph, convolutions(graph, images))
    assert_finds(detect_files(graph.save(path, [1, 64, 96, 3], {rows: 3}, None, np.uint8), image))


def test_the_size_of_a_dynamic_input(path, image, yaml):
    write_onnx(path, "nchw", free=True)
    assert_finds(detect_files(path, image, config=yaml, size="96x64"))
    assert "The input is" in detect_files(path, image, config=yaml).assumptions[0]
    with pytest.raises(ak.AnchorkitError, match="takes only 96x64"):
        detect_files(write_onnx(path), image, size=128)


def test_a_graph_with_its_own_nms(path, image):
    graph = Graph()
    best = graph.ReduceMax(decoded(graph, convolutions(graph)), axes=[0], keepdims=0)
    with pytest.raises(ak.ModelError, match="its own NMS"):
        detect_files(graph.save(path, [1, 3, 64, 96], {best: 2}), image)
