import json
import shutil
import subprocess

import numpy as np
import pytest

import anchorkit as ak
from anchorkit.export.board_formats import BOARD_FORMATS

# Listed coarse to fine, as Darknet's are.
HEAD = ak.Head(
    "v5", anchors=[[10, 13], [16.25, 30.75], [30, 61], [62, 45]], strides=[16, 8], classes=2
)
LEVELS = [[[10, 13], [16.25, 30.75]], [[30, 61], [62, 45]]]
UNEVEN = ak.Head("v3", anchors=HEAD.anchors, strides=[8, 16], classes=2, masks=[[0], [1, 2, 3]])
SIZE = (640, 384)


def test_rknn_has_a_number_on_every_line():
    sides = [float(line) for line in BOARD_FORMATS["rknn"](HEAD, SIZE, None).splitlines()]
    assert np.reshape(sides, (2, -1, 2)).tolist() == LEVELS
    with pytest.raises(ak.AnchorkitError, match="split equally"):
        BOARD_FORMATS["rknn"](UNEVEN, SIZE, None)


def test_hailo_takes_whole_pixels_and_the_height_first():
    config = json.loads(BOARD_FORMATS["hailo"](HEAD, SIZE, None))
    assert (config["image_dims"], config["classes"]) == ([384, 640], 2)
    assert [(each["stride"], each["w"], each["h"]) for each in config["bbox_decoders"]] == [
        (8, [10, 16], [13, 31]),
        (16, [30, 62], [61, 45]),
    ]


def test_depthai_serves_both_versions():
    config = json.loads(BOARD_FORMATS["depthai"](HEAD, SIZE, ("cat", 'a "dog"')))
    old, new = config["nn_config"]["NN_specific_metadata"], config["heads"][0]["metadata"]
    assert config["nn_config"]["input_size"] == "640x384"
    assert old["anchors"] == np.ravel(LEVELS).tolist()
    assert old["anchor_masks"] == {"side80": [0, 1], "side40": [2, 3]}
    assert (new["anchors"], new["subtype"]) == (LEVELS, "yolov5")
    assert new["classes"] == config["mappings"]["labels"] == ["cat", 'a "dog"']


def test_depthai_with_uneven_levels_and_no_names():
    config = json.loads(BOARD_FORMATS["depthai"](UNEVEN, SIZE, ()))
    masks = config["nn_config"]["NN_specific_metadata"]["anchor_masks"]
    assert masks == {"side80": [0], "side40": [1, 2, 3]}
    assert config["mappings"]["labels"] == ["0", "1"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("head", "printed"), [(HEAD, "16 2 61"), (UNEVEN, "16 3 30.75")])
def test_the_c_array_compiles(tmp_path, head, printed):
    show = 'printf("%d %d %g", yolo_strides[1], yolo_anchor_counts[1], yolo_anchors[1][0][1]);'
    table = BOARD_FORMATS["c"](head, SIZE, None)
    source = f"#include <stdio.h>\n{table}int main(void) {{ {show} }}\n"
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-x", "c", "-", "-o", tmp_path / "a"]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output(tmp_path / "a", text=True) == printed
