"""Detectron2's YAML: defaults, Python values in strings, inheritance and writing."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from configs_support import codes

from anchorkit.configs import apply_edit, looks_like_config, plan_edit, read_config
from anchorkit.detector.assigners.grid_iou import Border
from anchorkit.detector.augmentation import Scale, Window
from anchorkit.errors import ConfigError

SIZES = '!!python/object/apply:eval ["[[x, x * 2**(1.0/2)] for x in [16, 64]]"]'
BASE = f"""\
MODEL:
  META_ARCHITECTURE: RetinaNet
  ANCHOR_GENERATOR:
    SIZES: {SIZES}  # two octaves
  RETINANET:
    IN_FEATURES: [p3, p5]
INPUT:
  MIN_SIZE_TRAIN: (400, 600)  # short sides
"""
CHILD = '_BASE_: "base.yaml"\n'


@pytest.fixture
def child(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)

    def save(text="", start=CHILD):
        (tmp_path / "child.yaml").write_bytes((start + text).encode())
        return tmp_path / "child.yaml"

    return save


def written(path, sizes=None, ratios=None, **options):
    config = read_config(path, **options)
    old = config.generator
    new = replace(old, sizes=sizes or old.sizes, aspect_ratios=ratios or old.aspect_ratios)
    apply_edit(plan_edit(config, new.levels))
    found = read_config(path)
    assert (found.generator, found.classes) == (new, config.classes)
    assert found.detector.preprocessing == config.detector.preprocessing
    assert not plan_edit(read_config(path, **options), new.levels).changed
    return path.read_bytes().decode()


def test_the_defaults_are_c4(child):
    config = read_config(child("MODEL:\n  WEIGHTS: a.pkl\n", ""))
    assert (config.strides, config.input_size, config.classes) == ((16,), (1333, 800), 80)
    assert "no _BASE_" in config.assumptions[0]
    root = 2**0.5
    first = [[32 * root, 32 / root], [32, 32], [32 / root, 32 * root], [64 * root, 64 / root]]
    np.testing.assert_allclose(config.levels[0].anchors[:4], first)
    assert config.detector.preprocessing.padding.multiple == 1


def test_python_values_are_worked_out(child):
    config = read_config(child())
    np.testing.assert_allclose(config.generator.sizes, [[16, 22.627417], [64, 90.509668]])
    assert config.detector.preprocessing.augmentation.steps == (Scale(400 / 800, 600 / 800),)
    assert (config.detector.assigner.negative, config.detector.assigner.positive) == (0.4, 0.5)


def test_the_eval_tag_is_never_run(child, tmp_path):
    marker = tmp_path / "ran"
    code = f"open({marker.as_posix()!r}, 'w')"
    path = child(f'MODEL:\n  ANCHOR_GENERATOR:\n    SIZES: !!python/object/apply:eval ["{code}"]')
    with pytest.raises(ConfigError, match=r"child\.yaml:4: .* only by running"):
        read_config(path)
    assert not marker.exists()


def test_settings_of_an_rpn(child):
    config = read_config(
        child(
            """\
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  ANCHOR_GENERATOR: {OFFSET: 0.5, ASPECT_RATIOS: "(1, 4)"}
  RPN: {IN_FEATURES: [p2, p4], BOUNDARY_THRESH: 2, IOU_THRESHOLDS: [0.6], IOU_LABELS: [0, 1]}
  ROI_HEADS: {NUM_CLASSES: 4}
INPUT:
  MIN_SIZE_TRAIN: !!python/tuple [500, 502]
  MIN_SIZE_TRAIN_SAMPLING: range
  CROP: {ENABLED: True, SIZE: [0.5, 0.5]}
"""
        )
    )
    assigner, steps = config.detector.assigner, config.detector.preprocessing
    assert (config.strides, config.classes, config.generator.offset) == ((4, 16), 4, 0.5)
    assert config.generator.aspect_ratios == ((1, 4), (1, 4))
    assert (assigner.negative, assigner.positive) == (0.6, 0.6)
    assert assigner.border == Border("ignore", 2)
    assert steps.augmentation.steps == (Window(0.5, 1, 1), Scale(0.62, 0.63))


def test_overrides_go_into_the_child(child, tmp_path):
    path = child("MODEL:\r\n  WEIGHTS: a.pkl  # mine\r\n", CHILD.replace("\n", "\r\n"))
    assert written(path, ((8, 12), (40, 60.5)), size=400, classes=3).split("\r\n") == [
        '_BASE_: "base.yaml"',
        "MODEL:",
        "  WEIGHTS: a.pkl  # mine",
        "  ANCHOR_GENERATOR:",
        "    SIZES: [[8, 12], [40, 60.5]]",
        "  RETINANET:",
        "    NUM_CLASSES: 3",
        "",
        "INPUT:",
        "  MIN_SIZE_TRAIN: (200, 300)",
        "  MIN_SIZE_TEST: 400",
        "  MAX_SIZE_TRAIN: 666",
        "  MAX_SIZE_TEST: 666",
        "",
    ]
    assert (tmp_path / "base.yaml").read_text() == BASE


def test_a_tag_and_a_tuple_are_changed_in_place(child):
    text = written(child(BASE, ""), ((8,), (40,)), size=(1333, 400))
    expected = BASE.replace(SIZES, "[[8], [40]]").replace("400, 600", "200, 300")
    assert text == expected + "  MIN_SIZE_TEST: 400\n"


@pytest.mark.parametrize("n_sizes", [1, 2, 3])
def test_a_dumped_config(child, n_sizes):
    ratios = [0.5, 2.0]
    generator = {"ASPECT_RATIOS": [ratios, ratios], "SIZES": [[16, 20], [64, 80]]}
    model = {"ANCHOR_GENERATOR": generator, "RPN": {"IN_FEATURES": ["p3", "p5"]}}
    dump = yaml.safe_dump({"INPUT": {"MIN_SIZE_TRAIN": 600}, "MODEL": model, "VERSION": 2})
    sizes = (10, 14, 18)[:n_sizes], (50, 70, 90)[:n_sizes]
    loaded = yaml.safe_load(written(child(dump, ""), sizes, ((0.25, 1, 3),) * 2, size=400))
    assert loaded["MODEL"]["ANCHOR_GENERATOR"] == {
        "ASPECT_RATIOS": [[0.25, 1, 3]] * 2,
        "SIZES": list(map(list, sizes)),
    }
    assert loaded["INPUT"]["MIN_SIZE_TRAIN"] == 300


def test_one_list_for_all_levels(child):
    path = child("MODEL:\n  ANCHOR_GENERATOR:\n    SIZES: [16, 64]\n")
    assert codes(read_config(path)) == {"sizes_on_every_level"}
    assert "SIZES: [8, 32]\n" in written(path, ((8, 32),) * 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ANCHOR_GENERATOR: {SIZES: [[8], [16], [32]]}", "SIZES has 3 lists"),
        ("ANCHOR_GENERATOR: {SIZES: [[8], [16, 32]]}", r"\[3, 6\] anchors"),
        ("ANCHOR_GENERATOR: {SIZES: [[0]]}", "expected a size"),
        ("ANCHOR_GENERATOR: {SIZES: [[.nan]]}", "expected a size from"),
        ("ANCHOR_GENERATOR: {SIZES: '[[9 ** 9 ** 9]]'}", "only by running"),
        ("ANCHOR_GENERATOR: {SIZES: '[[x for x in range(1, 999)]]'}", "2,994 anchors"),
        ("ANCHOR_GENERATOR: {ASPECT_RATIOS: [[-1]]}", "expected an aspect ratio"),
        ("ANCHOR_GENERATOR: {NAME: RotatedAnchorGenerator}", "other kinds of model"),
        ("META_ARCHITECTURE: SemanticSegmentor", "other kinds of model"),
        ("RETINANET: {IOU_THRESHOLDS: [0.5, 0.4]}", r"expected \[negative, positive\]"),
        ("RETINANET: {IN_FEATURES: [last]}", "tells the stride"),
    ],
)
def test_errors_name_their_line(child, text, message):
    with pytest.raises(ConfigError, match=rf"child\.yaml:3: .*{message}"):
        read_config(child(f"MODEL:\n  {text}\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from detectron2.config import LazyCall as L\nmodel = L(A)(b=1)\n", "LazyConfig"),
        ("from .mask_rcnn import (\n    dataloader,\n    model,\n)\n", "LazyConfig"),
        ("MODEL:\n  RPN:\n    ANCHOR_SIZES: (32, 64)\n", "framework that is not read"),
        ("architecture: RetinaNet\nRetinaHead: {a: 1}\n", "framework that is not read"),
        ("MODEL:\n  TYPE: swin\n", "no model of Detectron2"),
    ],
)
def test_look_alikes_are_refused(child, text, message):
    assert looks_like_config(child(text, ""))
    with pytest.raises(ConfigError, match=message):
        read_config(child(text, ""))
