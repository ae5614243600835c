"""Exports and saved outputs of YOLOv8 and YOLOX, and int8 exports whose scores are ruined."""

import json

import models_support as support
import numpy as np
import pytest
from cli_support import run, run_json, write_voc
from models_support import INPUT_WH, STRIDES, ULTRALYTICS, V8_BOX, Graph, write_v8, write_yolox

import anchorkit as ak
from anchorkit.export import export_anchors
from anchorkit.inference import compare, detect_files

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

SHAPE = [1, 3, *INPUT_WH[::-1]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def assert_finds(found, box=V8_BOX, atol=1e-3):
    (image,) = found.found
    np.testing.assert_allclose(image.detections.xyxy, [box], atol=atol)
    assert image.detections.class_id.tolist() == [1]


@pytest.mark.parametrize("style", ["rows", "final", "split", "joined"])
@pytest.mark.parametrize("reg_max", [1, 8, 16])
def test_an_export_needs_nothing_else(path, image, style, reg_max):
    model = ak.read_model(write_v8(path, style, reg_max=reg_max))
    assert model.head == ak.Head("v8", strides=STRIDES, classes=2, reg_max=reg_max)
    assert (model.input_size, model.final_rows) == (INPUT_WH, 20 if style == "final" else None)
    found = detect_files(path, image)
    assert_finds(found)
    assert (found.class_names, found.assumptions, found.problems) == (("cat", "dog"), (), ())


def test_a_cut_graph_without_metadata_says_what_it_is_taken_for(path, image):
    found = detect_files(write_v8(path, "split", metadata={}), image)
    assert_finds(found)
    assert "read as YOLOv8" in found.assumptions[0]


def test_yolox_takes_bgr_bytes_in_the_top_left_corner(path, image):
    assert ak.read_head(write_yolox(path)) == ak.Head("yolox", strides=STRIDES, classes=2)
    assert_finds(detect_files(path, image), [72, 28, 104, 44])


def test_a_dynamic_export_is_padded_as_predict_pads_it(path, tmp_path):
    write_v8(path, "split", free=True)
    support.red_square((192, 64), (80, 32, 96, 48)).save(tmp_path / "flat.png")
    found = detect_files(path, tmp_path / "flat.png")
    assert_finds(found, [64, 24, 112, 64])
    assert (found.input_size, ak.read_model(path).input_size) == (INPUT_WH, None)
    assert ak.read_config(path).input_size == (96, 96)


def test_dynamic_quantisation_hides_nothing(path, image):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(write_v8(path), path.with_name("q.onnx"), weight_type=QuantType.QUInt8)
    assert ak.read_model(path.with_name("q.onnx")).head == ak.read_head(path)
    assert_finds(detect_files(path.with_name("q.onnx"), image), atol=0.5)


@pytest.mark.parametrize("write", [write_v8, support.write_onnx])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_coarse_scores_are_named_and_the_advice_cures_them(path, image, write, form):
    from onnxruntime import quantization

    pixels = np.zeros(SHAPE, np.float32)
    pixels[0, 0, 24:32, 40:48] = 1

    def quantise(name, **options):
        reader = type(
            "Reader",
            (),
            {"get_next": lambda _, left=[pixels]: {"images": left.pop()} if left else None},
        )
        kind = quantization.QuantType.QUInt8
        options |= {"activation_type": kind, "quant_format": quantization.QuantFormat[form]}
        quantization.quantize_static(path, path.with_name(name), reader(), **options)
        return path.with_name(name)

    want = detect_files(write(path), image).found[0].detections
    ruined = quantise("ruined.onnx")
    found, shown = run_json("inspect", ruined), run("inspect", ruined)
    assert "coarse_scores" in [each["code"] for each in found["problems"]]
    assert "coarse_scores" in run("detect", ruined, image).stderr
    (labels := image.with_suffix(".txt")).write_text("0 0.5 0.5 0.2 0.2")
    plan = ak.plan(labels, ruined, measure=True)  # also where quantisation hides the anchors
    assert [each.code for each in plan.problems].count("coarse_scores") == 1
    nodes = found["nodes_to_exclude"]
    assert f"nodes_to_exclude={nodes}" in shown.stdout.splitlines()
    assert (shown.stdout + shown.stderr).count(repr(nodes[-1])) == 1

    cured = detect_files(quantise("cured.onnx", nodes_to_exclude=nodes), image)
    assert cured.problems == ()
    assert_finds(cured, want.xyxy[0], atol=1)
    np.testing.assert_allclose(cured.found[0].detections.confidence, want.confidence, atol=0.02)


def outputs_of(path, pixels):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"images": pixels})


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Saves the outputs of a three-level export for one red cell, in column 5 and row 3."""
    monkeypatch.setattr(support, "STRIDES", (8, 16, 32))
    monkeypatch.setattr(support, "INPUT_WH", (128, 128))

    def save(write, change=lambda x: x, **options):
        pixels = np.zeros((1, 3, 128, 128), np.float32)
        pixels[0, 2 if write is write_yolox else 0, 24:32, 40:48] = (
            255 if write is write_yolox else 1
        )
        outputs = outputs_of(write(tmp_path / "m.onnx", **options), pixels)
        np.savez(tmp_path / "board.npz", *map(change, outputs))
        return tmp_path / "board.npz"

    return save


IN_INPUT = [32, 20, 56, 44]


@pytest.mark.parametrize(
    ("style", "change", "layout"),
    [
        ("rows", lambda x: x, "decoded"),
        ("rows", lambda x: x.swapaxes(1, 2), "decoded"),
        ("rows", lambda x: x / np.c_[[128] * 4 + [1] * 2], "decoded_fractions"),
        ("final", lambda x: x, "final"),
        ("split", lambda x: x, "nchw"),
        ("split", lambda x: x[0].transpose(1, 2, 0), "nhwc"),
    ],
)
@pytest.mark.parametrize("has_config", [False, True])
def test_saved_outputs(board, style, change, layout, has_config):
    saved = board(write_v8, change, style=style)
    found = detect_files(saved, config=saved.with_name("m.onnx") if has_config else None)
    assert_finds(found, IN_INPUT)
    assert found.layout == layout
    assert has_config or "from YOLOv8" in found.assumptions[0]


@pytest.mark.parametrize(
    ("write", "options"), [(write_v8, {}), (write_v8, {"style": "split"}), (write_yolox, {})]
)
def test_saved_outputs_are_read_as_a_model(board, write, options):
    saved = board(write, **options)
    model = ak.read_model(saved)
    assert (model.head, model.input_size) == (ak.read_head(saved.with_name("m.onnx")), (128, 128))
    assert run_json("inspect", saved)["format"] == "outputs"
    assert ak.read_config(saved).input_size == (128, 128)
    np.savez(saved, *support.raw_outputs())
    with pytest.raises(ak.ModelError, match="do not show their head"):
        ak.read_model(saved)


def test_rknns_sum_of_scores_is_not_taken_for_objectness(board):
    saved = board(write_v8, style="split", reg_max=1)
    parts = list(np.load(saved).values())
    levels = zip(parts[::2], [1 / (1 + np.exp(-logits)) for logits in parts[1::2]], strict=True)
    np.savez(saved, *(each for box, p in levels for each in (box, p, p.sum(1, keepdims=True))))
    assert_finds(detect_files(saved), IN_INPUT)


@pytest.mark.parametrize("config", [None, "yolov8n.yaml"])
@pytest.mark.parametrize("order", [1, -1])
def test_boxes_and_scores_saved_apart(board, order, config):
    saved = board(write_v8)
    np.savez(saved, *np.split(np.load(saved)["arr_0"], [4], axis=1)[::order])
    assert_finds(detect_files(saved, config=config), IN_INPUT)


def test_joined_levels_without_dfl_and_with_rknns_keypoints(board):
    saved = board(
        write_v8, lambda x: x + np.r_[[0.5] * 4, 0, 0][:, None, None], style="joined", reg_max=1
    )
    assert_finds(detect_files(saved), [28, 16, 60, 48])
    np.savez(saved, *np.load(saved).values(), np.ones((1, 17, 3, 336), np.float32))
    assert_finds(detect_files(saved), [28, 16, 60, 48])


@pytest.mark.parametrize(("channels", "axes"), [((64, 4, 1), (0, 1, 2)), ((64, 64), (1, 2, 0))])
def test_classes_that_make_saved_levels_look_like_others(tmp_path, channels, axes):
    """The first has the channels of a YOLOX. The second's could be the columns of one level."""
    levels = [np.full((n, side, side), -9.0) for side in (40, 20, 10) for n in channels]
    np.savez(tmp_path / "board.npz", *(level.transpose(axes) for level in levels))
    head = ak.Head("v8", strides=[8, 16, 32], classes=channels[1])
    assert ak.read_head(tmp_path / "board.npz") == head


def test_four_classes_that_come_before_their_boxes(tmp_path):
    levels = (np.full((1, n, side, side), -9.0) for side in (40, 20, 10) for n in (4, 64))
    np.savez(tmp_path / "board.npz", *levels)
    assert ak.read_head(tmp_path / "board.npz") == ak.Head("v8", strides=[8, 16, 32], classes=4)


def test_nodes_out_of_order_as_half_precision_exports_have_them(path, image):
    import onnx

    model = onnx.load(write_v8(path))
    model.graph.node.reverse()
    onnx.save(model, path)
    assert_finds(detect_files(path, image))


def test_small_mask_coefficients_of_an_export_are_not_taken_for_classes(path, image):
    import onnx

    model = onnx.load(write_v8(path))
    masks = onnx.numpy_helper.from_array(np.full((1, 32, 120), 0.1, np.float32), "masks")
    model.graph.initializer.append(masks)
    rows = model.graph.output[0].name
    model.graph.node.append(onnx.helper.make_node("Concat", [rows, "masks"], ["all"], axis=1))
    model.graph.output[0].name = "all"
    onnx.save(model, path)
    assert_finds(detect_files(path, image))


def test_saved_outputs_of_yolox(board):
    assert_finds(detect_files(board(write_yolox)), [36, 22, 52, 30])


@pytest.mark.parametrize("config", ["yolov8n.yaml", "yolo11n.pt"])
@pytest.mark.parametrize("style", ["rows", "split", "joined", "final"])
def test_a_stock_name_as_the_config_takes_the_classes_of_the_outputs(board, config, style):
    assert_finds(detect_files(board(write_v8, style=style), config=config), IN_INPUT)


def test_saved_rows_that_share_one_scale(board):
    saved = board(write_v8, lambda x: (x / 0.7).round().astype(np.uint8))
    assert [each.code for each in detect_files(saved, quantization=(0.7, 0)).problems] == [
        "coarse_scores"
    ]


def test_only_saved_outputs_show_their_layout(board, image):
    saved = board(write_v8)
    assert "layout='decoded'" in run("detect", saved).stdout
    assert "layout" not in run("detect", saved.with_name("m.onnx"), image).stdout


@pytest.mark.parametrize("write", [write_v8, write_yolox])
def test_the_commands_take_an_export(path, tmp_path, write):
    found = run_json("inspect", write(path))
    assert found["levels"] == [{"stride": stride, "anchors": []} for stride in STRIDES]
    assert "Anchor-free" in run("inspect", path).stdout
    data = write_voc(tmp_path / "voc", [(30, 40), (44, 20)] * 10, image_wh=INPUT_WH)
    assert run_json("check", data, path)["input_size"] == list(INPUT_WH)
    assert run_json("plan", data, path)["input_size"] == list(INPUT_WH)


def test_another_reg_max_is_a_difference(path, tmp_path):
    model, other = ak.read_model(write_v8(path)), write_v8(tmp_path / "o.onnx", reg_max=8)
    assert compare(model, ak.read_config(path)) == ()
    assert [each.code for each in compare(model, ak.read_config(other))] == ["decoding_differs"]


def test_files_for_boards(path):
    v8 = ak.read_config(write_v8(path))
    hailo = json.loads(export_anchors(v8, "hailo"))
    assert (hailo["regression_length"], hailo["classes"], hailo["image_dims"]) == (16, 2, [64, 96])
    assert list(hailo["bbox_decoders"][1]) == ["name", "stride", "reg_layer", "cls_layer"]
    (depthai,) = json.loads(export_anchors(v8, "depthai"))["heads"]
    assert (depthai["metadata"]["subtype"], depthai["outputs"][0]) == ("yolov8", "output1_yolov6r2")
    text = export_anchors(v8, "c")
    assert "#define YOLO_REG_MAX 16" in text and "{8, 16}" in text and "anchor" not in text
    yolox = ak.read_config(write_yolox(path))
    assert "objectness_layer" in export_anchors(yolox, "hailo")
    no_dfl = ak.read_config(write_v8(path, reg_max=1))
    for config, port in (v8, "rknn"), (yolox, "depthai"), (no_dfl, "hailo"):
        with pytest.raises(ak.ConfigError, match="format 'c'"):
            export_anchors(config, port)


def pooled(graph):
    features = graph.Conv("images", np.ones((8, 3, 8, 8)), strides=[8, 8])
    return graph.Flatten(graph.GlobalAveragePool(graph.Mul(features, graph.Sigmoid(features))))


def ending_in(*channels):
    def outputs(graph):
        levels = support.split_convolutions(graph, np.zeros(channels[0]), channels[1:])
        return dict.fromkeys([part for level in levels for part in level], 4)

    return outputs


@pytest.mark.parametrize(
    ("outputs", "metadata", "message"),
    [
        (lambda graph: {pooled(graph): 2}, {}, "is a classifier"),
        (lambda graph: {graph.Relu("images"): 4}, {}, "does not end as a known"),
        (lambda graph: dict.fromkeys(support.convolutions(graph), 4), ULTRALYTICS, "does not end"),
        (ending_in(12, 3, 6), {}, "does not end as a known"),
        (ending_in(4, 1, 2), {"stride": "32"}, "does not end as a known"),
        (ending_in(7, 7), {}, "does not end as a known"),
        (ending_in(64, 2, 1), ULTRALYTICS | {"task": "obb"}, "boxes are rotated"),
    ],
)
def test_other_models_get_one_message(path, image, outputs, metadata, message):
    graph = Graph()
    result = run("detect", graph.save(path, SHAPE, outputs(graph), metadata=metadata), image)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reg_max", "size", "codes"),
    [
        ("yolo11n_int8.onnx", 16, 320, []),
        ("yolo26n_int8.onnx", 1, 640, []),
        ("yolov8n_static_int8.onnx", 16, 320, ["coarse_scores"]),
    ],
)
def test_published_exports(shared, unpacked, name, reg_max, size, codes):
    path = shared / "trained" / name
    assert ak.read_head(path) == ak.Head("v8", strides=[8, 16, 32], classes=80, reg_max=reg_max)
    found = detect_files(path, next(unpacked("coco128val").rglob("000000000139.jpg")))
    assert (found.input_size, [each.code for each in found.problems]) == ((size, size), codes)
    detections = found.found[0].detections
    television = detections.xyxy[detections.class_id == found.class_names.index("tv")][0]
    np.testing.assert_allclose(television, [7, 168, 156, 263], atol=5)  # COCO's label


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_v8, write_yolox])
def test_changed_bytes_give_a_result_or_a_refusal(path, image, write):
    import onnx

    data, rng = write(path).read_bytes(), np.random.default_rng(0)
    nodes_end = data.index(onnx.load(path).graph.initializer[0].SerializeToString())
    refused = 0
    for place in [*rng.integers(nodes_end, size=120), *rng.integers(-250, 0, size=60)]:
        changed = bytearray(data)
        changed[place] ^= 1 << rng.integers(8)
        path.write_bytes(changed)
        try:
            detect_files(path, image)
        except ak.AnchorkitError:
            refused += 1
    assert refused > 60
