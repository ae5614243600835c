from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from models_support import ANCHORS, STRIDES, write_cfg, write_yaml

import anchorkit as ak
from anchorkit.inference import compare
from anchorkit.models import Model


def model_of(anchors=ANCHORS, strides=STRIDES, has_head=True):
    head = ak.Head("v5", anchors=anchors.reshape(-1, 2), strides=strides, classes=2)
    head = head if has_head else None
    return Model(path=Path("best.pt"), format="onnx", head=head, strides=strides, classes=2)


def test_float16_rounding_is_no_difference(tmp_path):
    anchors = np.random.default_rng(0).uniform(0.9, 1.1, ANCHORS.shape) * ANCHORS
    config = ak.read_config(write_yaml(tmp_path / "m.yaml", anchors))
    assert compare(model_of(anchors.astype(np.float16)), config) == ()


def test_one_pixel_on_one_level_is(tmp_path):
    anchors = ANCHORS.copy()
    anchors[1, 2, 1] += 1
    (problem,) = compare(model_of(anchors), ak.read_config(write_yaml(tmp_path / "m.yaml")))
    assert (problem.code, problem.path) == ("anchors_differ", str(tmp_path / "m.yaml"))
    assert problem.message == (
        "the anchors at stride 16 are 30,61 62,45.25 59,119 here, but 30,61 62,45.25 59,120 in "
        "best.pt"
    )


@pytest.mark.parametrize(
    ("model", "yaml", "codes"),
    [
        (model_of(strides=(8, 32)), {}, ["strides_differ"]),
        (model_of(), {"classes": 80}, []),
        (model_of(), {"anchors": 3}, ["anchors_differ"]),
        (model_of(ANCHORS[:, :2]), {}, ["anchors_differ"] * 2),
        (model_of(ANCHORS[:, ::-1]), {}, ["anchors_differ"] * 2),
        (model_of(has_head=False), {"anchors": ANCHORS * 2, "classes": 5}, []),
    ],
)
def test_each_kind_of_difference(tmp_path, model, yaml, codes):
    config = ak.read_config(write_yaml(tmp_path / "m.yaml", **yaml))
    assert [problem.code for problem in compare(model, config)] == codes


def test_another_decoding(tmp_path):
    problems = compare(model_of(), ak.read_config(write_cfg(tmp_path / "m.cfg")))
    assert [problem.code for problem in problems] == ["decoding_differs"]


def test_classes_differ_where_the_dataset_does_not_override_them(tmp_path):
    model = replace(model_of(has_head=False), classes=3)
    for config in ak.read_config(write_cfg(tmp_path / "m.cfg")), ak.read_config(model_of()):
        assert [problem.code for problem in compare(model, config)] == ["classes_differ"]
    v7 = write_yaml(tmp_path / "m.yaml")
    v7.write_text(v7.read_text().replace("Detect", "IDetect"))
    assert compare(model, ak.read_config(v7)) == ()
