import numpy as np
import pytest
from models_support import ANCHORS, INPUT_WH, STRIDES, Graph, convolutions, decoded, write_onnx

import anchorkit as ak
from anchorkit.models import read_model

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

HEAD = ak.Head("v5", anchors=ANCHORS.reshape(-1, 2), strides=STRIDES, classes=2)
SHAPE = [1, 3, *INPUT_WH[::-1]]
EXTERNAL = {"save_as_external_data": True, "location": "m.data", "size_threshold": 100}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "m.onnx"


@pytest.mark.parametrize("style", ["v5", "v7"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": np.float16}, {"batch": 2}, {"free": True}, {"bias_apart": True}, EXTERNAL],
    ids=str,
)
def test_a_decoded_export_gives_its_anchors(path, style, options):
    model = read_model(write_onnx(path, style, names={0: "cat", 1: "dog"}, **options))
    assert (model.head, model.input_size, model.problems) == (HEAD, INPUT_WH, ())
    assert (model.format, model.class_names) == ("onnx", ("cat", "dog"))


def test_rows_by_cell_and_as_fractions(path):
    head = ak.read_head(write_onnx(path, "tensorflow"))
    np.testing.assert_allclose(head.level_anchors, ANCHORS, rtol=1e-6)


@pytest.mark.parametrize(("flavour", "scale"), [("v3", 1.0), ("v4", 1.2)])
def test_darknet_decodings_are_told_apart(path, flavour, scale):
    expected = ak.Head(flavour, anchors=HEAD.anchors, strides=STRIDES, classes=2, scale_x_y=scale)
    assert ak.read_head(write_onnx(path, flavour)) == expected


@pytest.mark.parametrize(("style", "classes"), [("nchw", None), ("sigmoid", None), ("nahwc", 2)])
def test_a_cut_graph_holds_no_anchors(path, style, classes):
    model = read_model(write_onnx(path, style))
    assert (model.head, model.strides, model.classes) == (None, STRIDES, classes)
    with pytest.raises(ak.ModelError, match=r"m.onnx: .*cut at the convolutions.* no anchors"):
        ak.read_head(path)


def test_anchors_are_found_before_nms(path):
    graph = Graph()
    best = graph.ReduceMax(decoded(graph, convolutions(graph)), axes=[0], keepdims=0)
    assert ak.read_head(graph.save(path, SHAPE, {best: 2})) == HEAD


def test_a_size_that_the_graph_computes(path):
    graph = Graph()
    padded = graph.Pad("images", graph.Concat([0] * 4, [0] * 4, axis=0))
    assert (
        ak.read_head(graph.save(path, SHAPE, {decoded(graph, convolutions(graph, padded)): 3}))
        == HEAD
    )


def test_dynamic_quantisation(path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    graph = Graph()
    stem = graph.Conv("images", np.ones((3, 3, 1, 1)))
    graph.save(path, SHAPE, {decoded(graph, convolutions(graph, stem)): 3})
    quantize_dynamic(path, path.with_name("q.onnx"), weight_type=QuantType.QUInt8)
    assert ak.read_head(path.with_name("q.onnx")) == HEAD


def test_rows_that_are_not_slots_give_no_anchors(path):
    graph = Graph()
    levels = convolutions(graph)
    decoded(graph, levels)
    next(each for each in graph.constants if each.dims == [1, 3, 8, 12, 2]).raw_data = np.arange(
        1, 577, dtype=np.float32
    ).tobytes()
    with pytest.raises(ak.ModelError, match="not in a way that shows its anchors"):
        ak.read_head(graph.save(path, SHAPE, {graph.nodes[-1].output[0]: 3}))


def test_an_anchor_free_graph(path):
    graph = Graph()
    parts = [graph.Conv("images", np.ones((n, 3, 8, 8)), strides=[8, 8]) for n in (64, 80)]
    head = ak.read_head(graph.save(path, SHAPE, {graph.Concat(*parts, axis=1): 4}))
    assert head == ak.Head("v8", strides=[8], classes=80, reg_max=16)


@pytest.mark.parametrize("centre", ["Sigmoid", "Identity"])
def test_one_box_per_cell_in_units_of_the_stride_is_anchor_free(path, centre):
    graph, levels = Graph(), []
    for stride in STRIDES:
        raw = graph.Conv("images", np.ones((7, 3, stride, stride)), strides=[stride] * 2)
        rows = graph.Transpose(graph.Reshape(raw, [1, 7, -1]), perm=[0, 2, 1])
        xy, wh, scores = graph.Split(rows, [2, 2, 3], axis=2, n_outputs=3)
        cells = np.indices((SHAPE[2] // stride, SHAPE[3] // stride), float)[::-1].reshape(2, -1).T
        box = graph.Concat(graph.Add(getattr(graph, centre)(xy), cells), graph.Exp(wh), axis=2)
        levels.append(graph.Concat(graph.Mul(box, float(stride)), graph.Sigmoid(scores), axis=2))
    with pytest.raises(ak.ModelError, match=r"[Aa]nchor-free"):
        ak.read_head(graph.save(path, SHAPE, {graph.Concat(*levels, axis=1): 3}))


def test_names_are_never_evaluated(path, tmp_path):
    model = read_model(write_onnx(path, names=f"[open({str(tmp_path / 'touched')!r}, 'w'), 'b']"))
    assert model.class_names == ()
    assert not (tmp_path / "touched").exists()


def test_a_file_cut_anywhere_is_refused(path):
    data = write_onnx(path).read_bytes()
    for length in [*np.linspace(1, len(data) - 1, 20, dtype=int), len(data) - 6]:
        path.write_bytes(data[:length])
        with pytest.raises(ak.ModelError, match="cut short"):
            read_model(path)


def test_a_graph_cannot_ask_for_unbounded_memory(path):
    graph = Graph()
    rows = graph.Expand(decoded(graph, convolutions(graph)), [1_000_000, 1, 1])
    with pytest.raises(ak.ModelError, match="cannot be run"):
        read_model(graph.save(path, SHAPE, {rows: 3}))


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "missing"])
def test_external_data_must_lie_in_the_folder(path, tmp_path, way):
    model = onnx.load(write_onnx(path, **EXTERNAL), load_external_data=False)
    outside = path.with_name("m.data").rename(tmp_path / "m.data")
    if way == "link":
        path.with_name("m.data").symlink_to(outside)
    location = {"relative": "../m.data", "absolute": str(outside)}.get(way, "m.data")
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ak.ModelError, match="missing" if way == "missing" else "outside its"):
        read_model(path)
