"""The pipeline.config of the TensorFlow Object Detection API."""

import json

import numpy as np
import pytest
from configs_support import codes, saved
from generator_support import assert_matches_golden, assigner_of

from anchorkit.configs import apply_edit, looks_like_config, plan_edit, read_config
from anchorkit.detector import Limit, Padding
from anchorkit.errors import ConfigError

SSD = """\
model {
  ssd {
    num_classes: 3
    image_resizer { fixed_shape_resizer { height: 300 width: 300 } }
    feature_extractor { type: 'ssd_mobilenet_v2_keras' }
    matcher { argmax_matcher { force_match_for_each_row: true } }
    anchor_generator {
      ssd_anchor_generator {
        min_scale: 0.20000000298
        max_scale: 0.95
        aspect_ratios: 1.0
        aspect_ratios: 2.0  # wide
        aspect_ratios: [0.5, 3.0, 0.333299994469]
      }
    }
  }
}
train_config: { fine_tune_checkpoint_type: "full" }
"""
FPN = """\
model: {  # a RetinaNet
  ssd {
    num_classes: 3
    image_resizer { fixed_shape_resizer { height: 320 width: 320 } }
    feature_extractor { type: "ssd_mobilenet_v2_fpn_keras" fpn { min_level: 3 } }
    matcher { argmax_matcher { force_match_for_each_row: true } }
    anchor_generator { multiscale_anchor_generator { aspect_ratios: [1, 2, .5] } }
  }
}
"""
RPN = """\
train_config { batch_size: 1; } model { faster_rcnn {
  num_classes: 3
  image_resizer { keep_aspect_ratio_resizer { } }
  feature_extractor { type: "faster_rcnn_resnet50_keras" }
  first_stage_anchor_generator {
    grid_anchor_generator { scales: [0.25, 0.5, 1, 2] aspect_ratios: [0.5, 1, 2] }
  }
  clip_anchors_to_image: true
} }
"""
RATIOS = "aspect_ratios: ["
PADDED = "keep_aspect_ratio_resizer { min_dimension: 256 max_dimension: 512 pad_to_max_dimension: t"
SSD_PADDED = ("fixed_shape_resizer { height: 300 width: 300", PADDED)
RPN_FPN = (
    ("resnet50_", "resnet50_fpn_"),
    ("grid_anchor_generator { scales: [0.25, 0.5, 1, 2]", "multiscale_anchor_generator {"),
    (RATIOS, f"min_level: 2 max_level: 6 normalize_coordinates: false {RATIOS}"),
)


def in_generator(fields):
    return RATIOS, f"{fields} {RATIOS}"


@pytest.fixture
def read(tmp_path):
    def read(text, *edits, **options):
        return read_config(saved(tmp_path, "pipeline.config", text, *edits), **options)

    return read


def written(config, values=None):
    """The config that is read back, and its text. Writing it again must change nothing."""
    generator = config.generator if values is None else config.generator.with_values(values)
    apply_edit(plan_edit(config, generator.levels))
    found = read_config(config.path)
    for got, wanted in zip(found.levels, generator.levels, strict=True):
        np.testing.assert_allclose(got.anchors, wanted.anchors, rtol=1e-12)
    assert found.detector.preprocessing == config.detector.preprocessing
    assert (found.detector.assigner, found.classes) == (config.detector.assigner, config.classes)
    assert not plan_edit(found, found.levels).changed
    return found, config.path.read_text()


def grid(config, level, input_wh=None):
    """Cells, step and origin, each for x and y."""
    input_wh = np.array(input_wh or config.input_size, float)[:, None]
    return np.array(config.generator.grid(level, input_wh))[..., 0].tolist()


@pytest.mark.parametrize(
    ("text", "name"), [(SSD, "tf_ssd"), (FPN, "tf_multiscale"), (RPN, "tf_grid_clipped")]
)
def test_goldens(read, text, name):
    assert_matches_golden(read(text), name)


@pytest.mark.slow
def test_stock_configs(shared, tmp_path):
    folder = shared / "generators" / "configs"
    entries = json.loads((folder / "expected.json").read_text())
    entries = {name: entry for name, entry in entries.items() if name.startswith("tf-")}
    assert len(entries) == 5
    for name, entry in entries.items():
        config, resize = read_config(folder / name), entry["resize"]
        assert (config.generator.name, config.problems) == (entry["generator"], ())
        assert config.detector.assigner == assigner_of(entry["matcher"])
        for i, (level, wanted) in enumerate(zip(config.levels, entry["levels"], strict=True)):
            np.testing.assert_allclose(level.anchors, wanted["anchors"], atol=0.001)
            np.testing.assert_allclose(
                grid(config, i)[1:], [wanted["stride"], wanted["origin"]], atol=0.001
            )
        test, found = resize["test"], config.detector.preprocessing
        assert found.resize == test["mode"]
        assert list(found.input_size) == (test.get("size") or [test["long_max"], *test["choice"]])
        assert found.padding == Padding(1, resize["pad_to"] and tuple(resize["pad_to"]))
        assert len(found.augmentation.steps) == len(entry["scale_augmentation"])
        assert not plan_edit(config, config.levels).changed
        (tmp_path / "copy.config").write_bytes(config.path.read_bytes())
        values = [tunable.values * 0.8 for tunable in config.generator.tunable()]
        written(read_config(tmp_path / "copy.config", size=416), values)


def test_grids_follow_the_extractor_and_the_generators_own_steps(read):
    assert grid(read(SSD, ("keras'", "keras' pad_to_multiple: 32")), 0) == [
        [20, 20],
        [15, 15],
        [7.5, 7.5],
    ]
    two = ("keras'", "keras' num_layers: 2"), in_generator("num_layers: 2 scales: [.1, .4, .9]")
    config = read(SSD, *two, in_generator("width_stride: [16, 30] height_stride: [16, 32]"))
    assert grid(config, 1) == [[10, 10], [30, 32], [15, 16]]
    assert config.levels[1].anchors[-1] == pytest.approx([180, 180])  # sqrt(0.4 * 0.9) * 300
    assert written(config, [np.array([0.1, 0.3]), np.ones(1)] + [np.ones(1)] * 2)
    atrous = read(
        RPN,
        ('keras"', 'keras" first_stage_features_stride: 8'),
        in_generator("width_stride: 8 height_stride: 8 height_offset: 4 width: 128"),
    )
    assert (grid(atrous, 0, (80, 40)), atrous.problems) == ([[10, 5], [8, 8], [0, 4]], ())
    assert atrous.levels[0].anchors[4].tolist() == [32, 64]


def test_only_an_ssd_with_a_fixed_input_moves_its_origin(read):
    assert grid(read(FPN), 4)[2] == [0, 0]
    varying = read(FPN, ("fixed_shape_resizer { height: 320 width: 320", "identity_resizer {"))
    assert varying.resize == "none"
    for config in (varying, read(RPN, *RPN_FPN)):
        assert grid(config, 4, (330, 330))[2] == [config.strides[4] / 2] * 2


def test_ssd_anchors_follow_the_padded_input(read):
    config = read(SSD, SSD_PADDED)
    assert config.levels[0].anchors[0].tolist() == [51.2, 51.2]
    larger = read(SSD, SSD_PADDED, size=512)
    assert larger.levels == config.detector.with_input_size((1024, 512)).levels
    assert "min_dimension: 512 max_dimension: 1024" in written(larger)[1]


def test_ssd_anchors_grow_when_a_config_gets_another_size(read):
    config = read(SSD)
    assert read_config(config, size=600).levels == read(SSD, size=600).levels
    scales, *others = (tunable.values for tunable in config.generator.tunable())
    halved = config.with_levels(config.generator.with_values([scales / 2, *others]).levels)
    assert read_config(halved, size=600).levels[1].anchors[0] == pytest.approx([105, 105])


def test_only_changed_numbers_are_written(read):
    config = read(SSD)
    scales, ratios, *base = (tunable.values for tunable in config.generator.tunable())
    _, text = written(config, [np.linspace(0.2, 0.7, 6), ratios * [1, 2, 1, 1, 1], *base])
    assert text == SSD.replace("0.95", "0.7").replace("2.0", "4")
    scales[2] = 0.4
    _, text = written(read(SSD), [scales, ratios, base[0] / 2, base[1]])
    added = "        base_anchor_width: 0.5\n        scales: [0.2, 0.35, 0.4, 0.65, 0.8, 0.95]\n"
    ends = "        min_scale: 0.20000000298\n        max_scale: 0.95\n"
    assert text == SSD.replace(ends, "").replace("4469]\n", f"4469]\n{added}")


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("text", [SSD, FPN, RPN])
def test_another_number_of_anchors(read, text, count):
    config = read(text)
    values = [
        np.geomspace(0.5, 3, count) if tunable.has_free_count else tunable.values * 0.7
        for tunable in config.generator.tunable()
    ]
    assert '"full"' not in written(config, values)[1]


def test_size_and_classes(read):
    assert "height: 200 width: 500" in written(read(SSD, size="500x200"))[1]
    assert "num_classes: 7" in written(read(RPN, classes=7, size=300))[1]
    assert read(FPN, size=300).input_size == (320, 320)
    square = "random_scale_crop_and_pad_to_square { output_size: 320 }"
    text = f"{FPN}train_config {{ data_augmentation_options {{ {square} }} }}"
    bifpn = ('mobilenet_v2_fpn_keras" fpn', 'efficientnet-b0_bifpn_keras" bifpn')
    assert "output_size: 640" in written(read(text, bifpn, size=600))[1]
    with pytest.raises(ConfigError, match="takes no other; leave out size"):
        read(SSD, ("ssd_mobilenet_v2_keras", "embedded_ssd_mobilenet_v1"), size=512)


@pytest.mark.parametrize(
    ("text", "edit", "code", "fixed"),
    [
        (FPN, ("min_level: 3", "min_level: 2"), "level_mismatch", "] min_level: 2 max_level: 7"),
        (FPN, in_generator("max_level: 5"), "level_mismatch", "min_level: 3 max_level: 5"),
        (SSD, in_generator("num_layers: 4"), "level_mismatch", "keras' num_layers: 4"),
        (SSD, ("keras'", "keras' num_layers: 3"), "level_mismatch", "        num_layers: 3\n"),
        (SSD, in_generator("scales: [.1, .2]"), "level_mismatch", "keras' num_layers: 2"),
        (
            FPN,
            ("force", "matched_threshold: 0.4 force"),
            "threshold_order",
            "unmatched_threshold: 0.4",
        ),
        (FPN, in_generator("normalize_coordinates: f"), "wrong_coordinates", "coordinates: true"),
        (
            SSD,
            ("matcher", "box_predictor { weight_shared_convolutional_box_predictor {} } matcher"),
            "counts_differ",
            "reduce_boxes_in_lowest_layer: false",
        ),
    ],
)
def test_writing_fixes_what_stops_the_trainer(read, text, edit, code, fixed):
    config = read(text, edit)
    assert [problem.code for problem in config.harmful_problems] == [code]
    found, text = written(config)
    assert fixed in text and not found.problems


def test_a_missing_pyramid_is_added(read):
    config = read(FPN, (" fpn { min_level: 3 }", ""), in_generator("min_level: 2"))
    assert "fpn { min_level: 2 max_level: 7 }" in written(config)[1]


@pytest.mark.parametrize(
    ("text", "edit", "code"),
    [
        (RPN, in_generator("height_stride: 8 width_stride: 8"), "strides_mismatch"),
        (FPN, ("320", "300"), "unfit_input"),
        (RPN, ("batch_size: 1", "max_number_of_boxes: 500"), "ignored_setting"),
        (
            RPN,
            ("batch_size: 1", "data_augmentation_options { ssd_random_crop {} rgb_to_gray {} }"),
            "ignored_setting",
        ),
    ],
)
def test_problems_that_last(read, text, edit, code):
    config = read(text, edit)
    assert codes(config) == codes(config.with_levels(config.levels)) == {code}
    assert config.detector.preprocessing.max_boxes_per_image == 100


@pytest.mark.parametrize(
    ("text", "option", "low", "high"),
    [
        (SSD, "random_pad_image {}", 0.5, 1),
        (SSD, "random_image_scale {}", 1, 1),
        (SSD, "random_crop_image { random_coef: 1 }", 1, 1),
        (SSD, "random_crop_image { min_area: 0.25 max_area: 0.64 }", 1.25, 2),
        (SSD, "ssd_random_crop_fixed_aspect_ratio {}", 1, 10**0.5),
        (SSD, "ssd_random_crop { operations { min_area: 0.25 max_area: 1 } }", 1, 2),
        (RPN, "random_scale_crop_and_pad_to_square {}", 0.1, 2),
        (RPN, "random_square_crop_by_scale {}", 1 / 1.3, 1 / 0.6),
    ],
)
def test_augmentation(read, text, option, low, high):
    config = read(f"{text}train_config {{ data_augmentation_options {{ {option} }} }}")
    scales = config.detector.preprocessing.augmentation.scales(np.random.default_rng(0), 5000)
    np.testing.assert_allclose([scales.min(), scales.max()], [low, high], rtol=0.01)


BOTH = "max_total_detections and max_detections_per_class"


@pytest.mark.parametrize(
    ("text", "fields", "limit"),
    [
        (SSD, "", Limit(100, BOTH)),
        (SSD, "post_processing { NMS { max_total_detections: 40 } }", Limit(40, BOTH)),
        (
            RPN,
            "second_stage_post_processing { NMS { max_total_detections: 300 } }",
            Limit(100, BOTH, per_class=True),
        ),
        (RPN, "first_stage_max_proposals: 20", Limit(20, "first_stage_max_proposals")),
    ],
)
def test_the_lowest_limit_on_detections_counts(read, text, fields, limit):
    fields = fields.replace("NMS", "batch_non_max_suppression")
    assert read(text, ("num_classes", f"{fields} num_classes")).detector.max_detections == limit


def test_what_is_not_known_is_stated(read):
    config = read(
        SSD + "train_config { data_augmentation_options { random_rotation90 {} } }",
        ("ssd_mobilenet_v2_keras", "my_net"),
        in_generator("num_layers: 3"),
    )
    assert len(config.levels) == 3
    assert "not one of the API's" in config.assumptions[0]
    assert "random_rotation90" in config.assumptions[1]


@pytest.mark.parametrize(
    ("text", "edit", "line", "cause"),
    [
        (SSD, ("ssd {", "center_net {"), 2, "anchor-free"),
        (SSD, ("ssd_anchor", "flexible_grid_anchor"), 8, "is not read"),
        (SSD, ("argmax", "bipartite"), 6, "not modelled"),
        (SSD, ("force_match_for_each_row", "ignore_thresholds"), 6, "not modelled"),
        (SSD, ("fixed_shape", "conditional_shape"), 4, "not modelled"),
        (SSD, ("image_resizer", "resizer"), 2, "ssd has no image_resizer"),
        (SSD, ("min_scale", "min_scales"), 9, "did you mean min_scale"),
        (SSD, ("2.0", "-2"), 12, "above 0"),
        (SSD, ("2.0", "nan"), 12, "a number"),
        (SSD, ("0.95", "950"), 8, "sides from"),
        (SSD, ("height: 300", "height: 99999"), 4, "at most"),
        (SSD, in_generator("num_layers: 8"), 8, "extractor has levels 4 to 9"),
        (SSD, in_generator("height_stride: 16"), 13, "each of the 6 layers"),
        (FPN, in_generator("scales_per_octave: 900"), 7, "anchors in each cell"),
        (FPN, in_generator("max_level: 1000000"), 7, "rising levels"),
        (FPN, ("aspect_ratios: [1, 2, .5]", ""), 7, "no aspect_ratios"),
        (FPN, ("true", "yes"), 6, "true or false"),
        (RPN, ("resnet50_", "resnet50_fpn_"), 6, "extractor has levels 2 to 6"),
        (RPN, ("resizer { }", "resizer { min_dimension: 2000 }"), 3, "above max_dimension"),
    ],
)
def test_refusals(read, tmp_path, text, edit, line, cause):
    with pytest.raises(ConfigError, match=f"pipeline.config:{line}: .*{cause}"):
        read(text, edit)
    assert looks_like_config(tmp_path / "pipeline.config")
