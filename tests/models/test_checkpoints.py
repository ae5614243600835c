import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from models_support import ANCHORS, STRIDES

import anchorkit as ak
from anchorkit.models import read_model

torch = pytest.importorskip("torch", reason="the checkpoints are written with the `torch` extra")

from models_support_torch import Network, write_checkpoint  # noqa: E402

HEAD = ak.Head("v5", anchors=ANCHORS.reshape(-1, 2), strides=STRIDES, classes=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.pt"


def codes(model):
    return [problem.code for problem in model.problems]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("grid", [False, True], ids=["v5", "v7"])
def test_anchors_come_in_pixels(path, dtype, grid):
    model = read_model(write_checkpoint(path, Network(grid=grid).to(dtype), opt={"imgsz": 410}))
    assert model.head == HEAD
    assert (model.format, model.class_names, model.problems) == ("checkpoint", ("cat", "dog"), ())
    assert model.input_size == (416, 416)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: {"model": torch.nn.ModuleList([net])}]
)
def test_every_way_to_save_a_module(path, zipped, protocol, wrap):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(wrap(Network()), path, **options)
    assert ak.read_head(path) == HEAD


def test_the_moving_average_wins_and_replaced_anchors_are_reported(path):
    model = read_model(write_checkpoint(path, ema=Network(ANCHORS * 2)))
    np.testing.assert_array_equal(model.head.level_anchors, ANCHORS * 2)
    assert codes(model) == ["anchors_replaced"]
    assert "10,14 16.5,30" in model.problems[0].message


def test_float16_rounding_is_no_replacement(path):
    network = Network(ANCHORS * 1.2345)
    network.yaml["anchors"] = (ANCHORS * 1.2345).reshape(2, -1).tolist()
    assert read_model(write_checkpoint(path, network.half())).problems == ()


def test_a_yaml_with_only_a_count(path):
    network = Network()
    network.yaml["anchors"] = 3
    assert codes(read_model(write_checkpoint(path, network))) == ["anchors_replaced"]


def test_placeholders_that_were_never_replaced(path):
    write_checkpoint(path, Network([[[0, 1], [2, 3], [4, 5]]] * 2))
    with pytest.raises(ak.ModelError, match="anchors: 3"):
        read_model(path)


def test_levels_listed_coarse_to_fine(path):
    assert ak.read_head(write_checkpoint(path, Network(ANCHORS[::-1].copy(), (16, 8)))) == HEAD


def test_anchors_that_are_a_view_into_a_larger_storage(path):
    network = Network()
    layer = network.model[-1]
    layer.anchors = torch.cat([layer.anchors * 9, layer.anchors]).mT.contiguous().mT[2:]
    assert ak.read_head(write_checkpoint(path, network)) == HEAD


def test_yolov7_with_one_table_reversed(path):
    network = Network(grid=True)
    network.model[-1].anchors *= 2
    model = read_model(write_checkpoint(path, network))
    assert (model.head, codes(model)) == (HEAD, ["anchors_disagree"])


def test_a_segmentation_model_keeps_its_anchors(path):
    model = read_model(write_checkpoint(path, Network(extra=32)))
    assert (model.head, codes(model)) == (HEAD, ["extra_outputs"])


def test_a_state_dict_needs_the_table_in_pixels(path):
    torch.save(Network(grid=True).state_dict(), path)
    assert (read_model(path).format, ak.read_head(path)) == ("state_dict", HEAD)
    torch.save(Network().state_dict(), path)
    with pytest.raises(ak.ModelError, match=r"in cells \(1.25,1.75 .* not the strides"):
        read_model(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_torchscript(path):
    settings = json.dumps({"shape": [1, 3, 64, 96], "names": {0: "cat", 1: "dog"}})
    torch.jit.trace(Network(), torch.zeros(1, 3, 8, 8)).save(
        path, _extra_files={"config.txt": settings}
    )
    model = read_model(path)
    assert (model.format, model.head) == ("torchscript", HEAD)
    assert (model.input_size, model.class_names) == ((96, 64), ("cat", "dog"))


def test_a_head_saved_as_plain_values(path):
    values = {"anchors": [(9, 8), (7, 6), (50, 40)], "strides": (32, 8), "masks": [[2], [0, 1]]}
    values |= {"flavour": "v4", "classes": 3, "scale_x_y": (1.05, 1.2), "new_coords": True}
    torch.save({**values, "weights": Network().state_dict()}, path)
    assert ak.read_head(path) == ak.Head(**values)


def test_a_checkpoint_of_ultralytics(path):
    network = Network()
    del network.model[-1].anchors
    network.model[-1].reg_max = 24
    model = read_model(write_checkpoint(path, network, train_args={"imgsz": 500, "max_det": 900}))
    assert model.head == ak.Head("v8", strides=STRIDES, classes=2, reg_max=24)
    assert (model.input_size, model.class_names) == ((512, 512), ("cat", "dog"))
    assert model.train_args == {"imgsz": 500, "max_det": 900}


class Classify(torch.nn.Identity):
    __module__ = "torch.nn"


def test_a_classifier_is_named(path, monkeypatch):
    monkeypatch.setattr(torch.nn, "Classify", Classify, raising=False)
    with pytest.raises(ak.ModelError, match="is a classifier"):
        read_model(write_checkpoint(path, torch.nn.Sequential(Classify())))


def test_an_anchor_free_model(path):
    network = Network()
    network.model[-1].anchors = torch.zeros(2, 8400)
    with pytest.raises(ak.ModelError, match="Anchor-free"):
        read_model(write_checkpoint(path, network))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_refused(path, zipped):
    torch.save({"model": Network()}, path, _use_new_zipfile_serialization=zipped)
    data = path.read_bytes()
    for length in np.linspace(4, len(data) - 1, 40, dtype=int):
        path.write_bytes(data[:length])
        with pytest.raises(ak.ModelError, match=r"best.pt: .*cut short"):
            read_model(path)


@pytest.mark.slow
def test_changed_bytes_give_a_result_or_a_refusal(path):
    torch.save({"model": Network(grid=True)}, path, _use_new_zipfile_serialization=False)
    data, rng, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(200):
        changed = data.copy()
        changed[rng.integers(len(data))] = rng.integers(256)
        changed.tofile(path)
        try:
            read_model(path)
        except ak.ModelError:
            refused += 1
    assert 0 < refused < 200


def test_a_named_function_is_not_called(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert ak.read_head(write_checkpoint(path, extra=Trap())) == HEAD
    with pytest.raises(ak.ModelError, match="no YOLOv5"):
        read_model(write_checkpoint(path, Trap()))
    assert not (tmp_path / "touched").exists()


def test_only_the_small_tables_are_read(path, monkeypatch):
    write_checkpoint(path)
    sizes, real_open = [], zipfile.ZipFile.open

    def counting_open(archive, info):
        sizes.extend([info.file_size] * ("/data/" in info.filename))
        return real_open(archive, info)

    monkeypatch.setattr(zipfile.ZipFile, "open", counting_open)
    read_model(path)
    assert sizes == [ANCHORS.size * 2, len(STRIDES) * 4]


@pytest.mark.slow
def test_neither_torch_nor_onnx_is_imported(path):
    code = f"import sys, anchorkit; anchorkit.read_head({str(write_checkpoint(path))!r}); "
    code += "sys.exit(bool({'torch', 'onnx'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def changed_head(anchors_px=ANCHORS, **attributes):
    network = Network(anchors_px, grid=True)
    for name, value in attributes.items():
        setattr(network.model[1], name, value)
    return network


def dfl():
    return torch.nn.ModuleDict({"conv": torch.nn.Conv2d(16, 1, 1)})


@pytest.mark.parametrize(
    "saved",
    [
        lambda: changed_head(reg_max=16, no=66),
        lambda: changed_head(dfl=dfl()),
        lambda: changed_head(dfl=dfl()).state_dict(),
        lambda: changed_head(no=6),
        lambda: changed_head(na=1),
        lambda: changed_head(ANCHORS[:, :1], type="models.yolox.DetectX"),
        lambda: changed_head([[[8, 8]], [[16, 16]]]),
        lambda: changed_head([[[8, 8]], [[16, 16]]]).state_dict(),
    ],
)
def test_an_anchor_free_head_with_an_anchors_buffer(path, saved):
    torch.save({"model": saved()}, path)
    with pytest.raises(ak.ModelError, match="Anchor-free"):
        read_model(path)


@pytest.mark.parametrize(
    ("anchors_px", "attributes"),
    [
        (ANCHORS[:, :1], {"na": 1, "type": "models.yolo.Detect"}),
        ([[[32, 32]], [[64, 64]]], {"na": 1}),
        (ANCHORS, {"na": 3, "type": "models.yolo.YOLOXDecoupledHead", "m": None}),
    ],
)
def test_heads_that_only_look_anchor_free(path, anchors_px, attributes):
    head = ak.read_head(write_checkpoint(path, changed_head(anchors_px, **attributes)))
    assert np.array_equal(head.level_anchors, anchors_px)
