import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from cli_support import run
from models_support import write_onnx, write_yaml

import anchorkit as ak
from anchorkit.export import export_anchors

# Listed coarse to fine, as Darknet's are.
HEAD = ak.Head(
    "v5", anchors=[[10, 13], [16.25, 30.75], [30, 61], [62, 45]], strides=[16, 8], classes=2
)
LEVELS = [[[10, 13], [16.25, 30.75]], [[30, 61], [62, 45]]]
UNEVEN = ak.Head("v3", anchors=HEAD.anchors, strides=[8, 16], classes=2, masks=[[0], [1, 2, 3]])
SIZE = (640, 384)
SEGMENT = Path(__file__).parent / "wild" / "port-segment-head" / "model.yaml"


def exported(head, format, **options):
    return export_anchors(ak.read_config(head, size=SIZE), format, **options)


def head_of(flavour, strides, **options):
    anchors = np.arange(1, 6 * len(strides) + 1).reshape(-1, 2) * 4
    return ak.Head(flavour, anchors=anchors, strides=strides, classes=2, **options)


def as_rockchip_reads(text):
    return np.reshape([float(line) for line in text.splitlines()], (3, -1, 2))


def test_rknn_has_a_number_on_every_line_and_the_finest_level_first():
    head = head_of("v5", [32, 16, 8])
    assert np.array_equal(as_rockchip_reads(exported(head, "rknn")), head.level_anchors[::-1])


@pytest.mark.parametrize(
    "head",
    [
        head_of("v5", [16, 32]),
        head_of("v5", [8, 16, 32, 64]),
        head_of("v3", [8, 16, 32], masks=[[0, 1], [2, 3, 4], [5, 6, 7, 8]]),
    ],
)
def test_rknn_refuses_what_would_be_split_wrongly(head):
    with pytest.raises(ak.ConfigError, match="equally into 3 levels"):
        exported(head, "rknn")


def test_hailo_takes_whole_pixels_and_the_height_first():
    config = json.loads(exported(HEAD, "hailo"))
    assert (config["image_dims"], config["classes"]) == ([384, 640], 2)
    assert [(each["stride"], each["w"], each["h"]) for each in config["bbox_decoders"]] == [
        (8, [10, 16], [13, 31]),
        (16, [30, 62], [61, 45]),
    ]


def test_depthai_serves_both_versions():
    config = json.loads(exported(HEAD, "depthai", class_names=("cat", 'a "dog"')))
    old, new = config["nn_config"]["NN_specific_metadata"], config["heads"][0]["metadata"]
    assert config["nn_config"]["input_size"] == "640x384"
    assert old["anchors"] == np.ravel(LEVELS).tolist()
    assert old["anchor_masks"] == {"side80": [0, 1], "side40": [2, 3]}
    assert (new["anchors"], new["subtype"]) == (LEVELS, "yolov5")
    assert new["classes"] == config["mappings"]["labels"] == ["cat", 'a "dog"']


def test_depthai_with_uneven_levels_and_no_names():
    config = json.loads(exported(UNEVEN, "depthai"))
    masks = config["nn_config"]["NN_specific_metadata"]["anchor_masks"]
    assert masks == {"side80": [0], "side40": [1, 2, 3]}
    assert config["mappings"]["labels"] == ["0", "1"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("head", "printed"), [(HEAD, "16 2 61"), (UNEVEN, "16 3 30.75")])
def test_the_c_array_compiles(tmp_path, head, printed):
    show = 'printf("%d %d %g", yolo_strides[1], yolo_anchor_counts[1], yolo_anchors[1][0][1]);'
    table = exported(head, "c")
    source = f"#include <stdio.h>\n{table}int main(void) {{ {show} }}\n"
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-x", "c", "-", "-o", tmp_path / "a"]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output(tmp_path / "a", text=True) == printed


@pytest.mark.parametrize(
    ("head", "subtype"),
    [
        (head_of("v5", [8, 16, 32, 64]), "yolov5"),
        (head_of("v5", [16, 32]), "yolov5"),
        (head_of("v3", [32, 16, 8]), "yolov3"),
        (head_of("v3", [32, 16]), "yolov3-tiny"),
        (head_of("v4", [32, 16], scale_x_y=1.05), "yolov3-tiny"),
        (head_of("v4", [8, 16, 32], scale_x_y=[1.2, 1.1, 1.05]), "yolov3"),
        (head_of("v4", [8, 16, 32], scale_x_y=2, new_coords=True), "yolov5"),
    ],
)
def test_depthai_3_gets_a_subtype_and_an_output_for_each_stride(head, subtype):
    (entry,) = json.loads(exported(head, "depthai"))["heads"]
    metadata = entry["metadata"]
    assert (metadata["subtype"], metadata["strides"]) == (subtype, sorted(head.strides))
    # The parsers pair the strides with the sorted names that contain "_yolo".
    used = sorted(name for name in entry["outputs"] if "_yolo" in name)
    assert used == entry["outputs"] == metadata["yolo_outputs"]
    assert len(set(used)) == len(head.strides)


def test_depthai_has_the_names_of_luxoniss_exporter(tmp_path):
    path = write_yaml(tmp_path / "m.yaml")
    for module, suffix in ("Detect", "yolov5"), ("IDetect", "yolov7"):
        path.write_text(path.read_text().replace("Detect", module))
        (entry,) = json.loads(export_anchors(ak.read_config(path), "depthai"))["heads"]
        assert entry["outputs"] == [f"output1_{suffix}", f"output2_{suffix}"]


@pytest.mark.parametrize(
    "head", [head_of("v2", [32]), head_of("v4", [8], scale_x_y=2), head_of("v5", [8, 8])]
)
def test_depthai_refuses_what_it_would_decode_wrongly(head):
    with pytest.raises(ak.ConfigError, match="DepthAI"):
        exported(head, "depthai")


def test_a_segmentation_model():
    result = run("inspect", SEGMENT, "--as", "rknn")
    assert result.exit_code == 0
    expected = yaml.safe_load(SEGMENT.read_text())["anchors"]
    assert as_rockchip_reads(result.stdout).reshape(3, -1).tolist() == expected


@pytest.mark.parametrize("format", ["rknn", "hailo", "depthai", "c"])
def test_other_heads_of_yolov5_give_what_the_plain_one_does(tmp_path, format):
    def text_for(layer):
        path = tmp_path / "m.yaml"
        path.write_text(SEGMENT.read_text().replace("Segment, [nc, anchors, 32, 128]", layer))
        return export_anchors(ak.read_config(path), format)

    plain = text_for("Detect, [nc, anchors]")
    assert text_for("Decoupled_Detect, [nc, anchors]") == plain
    assert export_anchors(ak.read_config(SEGMENT), format) == plain


def test_a_config_without_a_class_count():
    config = replace(ak.read_config(SEGMENT), classes=None)
    assert len(export_anchors(config, "rknn").splitlines()) == 18
    assert "YOLO_CLASSES" not in export_anchors(config, "c")
    for format in ("hailo", "depthai"):
        with pytest.raises(ak.ConfigError, match="no class count"):
            export_anchors(config, format)


def test_a_models_class_names_reach_depthai(tmp_path):
    pytest.importorskip("onnxruntime")
    model = write_onnx(tmp_path / "m.onnx", names=["cat", "dog"])
    printed = json.loads(run("inspect", model, "--as", "depthai").stdout)
    assert printed["mappings"]["labels"] == ["cat", "dog"]


def test_bad_arguments(tmp_path):
    with pytest.raises(ak.ConfigError, match="only a count of anchors"):
        export_anchors(ak.read_config(write_yaml(tmp_path / "m.yaml", anchors=3)), "c")
    with pytest.raises(ak.ConfigError, match="1 names for 2 classes"):
        exported(HEAD, "depthai", class_names=["cat"])
    with pytest.raises(ak.AnchorkitError, match="format is 'k210'"):
        exported(HEAD, "k210")
    with pytest.raises(ak.AnchorkitError, match="the result of read_config"):
        export_anchors(HEAD, "c")
