"""The cost of a model, and levels dropped from it or added to it."""

import re

import pytest
from configs_support import DARKNET, assert_reads_back, made_up, saved
from graph_support import model_text

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.errors import ConfigError

# The input's side, and the GFLOPs or BFLOPs that the trainer prints or publishes.
PUBLISHED = {
    "yolov5/yolov5n.yaml": (640, 4.5),
    "yolov5/yolov5s.yaml": (640, 16.5),
    "yolov5/yolov5s6.yaml": (640, 16.8),
    "yolov7/yolov7.yaml": (640, 104.7),
    "yolov7/yolov7-tiny.yaml": (640, 13.8),
    "yolov7/deploy/yolov7-w6.yaml": (1280, 360.0),
    "darknet/yolov2-tiny-voc.cfg": (416, 6.97),
    "darknet/yolov3.cfg": (416, 65.86),
    "darknet/yolov3-tiny.cfg": (416, 5.56),
    "darknet/yolov4.cfg": (416, 60.1),
    "darknet/yolov4-tiny.cfg": (416, 6.9),
}
ANCHOR_FREE = """\
nc: 3
scales:
  n: [0.5, 0.25, 1024]
  m: [1, 1, 64]
backbone:
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 2, C2f, [128, True]]
head:
  - [[2], 1, Detect, [nc]]
"""


def flow_style(text):
    """As the stock files of YOLOv5 are written."""
    layers = re.sub(r"(?m)^  - (\[.*\])", r"   \1,", text[text.index("backbone") :])
    layers = layers.replace(":\n   ", ":\n  [").replace("\nhead", "  ]\nhead")
    return text[: text.index("backbone")] + layers + "  ]\n"


STYLES = {
    "block": lambda text: text,
    "flow": flow_style,
    "crlf": lambda text: flow_style(text).replace("\n", "\r\n"),
    "count": lambda text: re.sub(r"anchors:\n(  - .*\n)+", "anchors: 2\n", text),
    "one line": lambda text: re.sub(
        r"anchors:\n(  - .*\n)+", "anchors: [[8,9], [20,30], [50,60]]\n", text
    ),
    "relative": lambda text: text.replace("[17, 20, 23]", "[-7, -4, -1]"),
}


def model(tmp_path, *edits, strides=(8, 16, 32)):
    return read_config(saved(tmp_path, "model.yaml", model_text(strides), *edits))


def levels_at(config, strides, count=2):
    return made_up(config.with_levels(config.detector.with_strides(strides).levels), count)


def written(config, strides):
    return plan_edit(config, levels_at(config, strides)).after.text


def assert_variant_reads_back(config, strides, output):
    levels = levels_at(config, strides)
    apply_edit(plan_edit(config, levels, output=output))
    found = read_config(output)
    assert_reads_back(config, levels, found)
    assert found.network.flops((64, 96)) == config.with_levels(levels).network.flops((64, 96))


def test_cost_by_hand(tmp_path):
    # Focus 12*8*9 at stride 2, two of 8*8*9 at 8 and 16, and heads of 16*14 and 8*14.
    per_pixel = 864 / 4 + (576 + 224) / 64 + (576 + 112) / 256
    config = read_config(saved(tmp_path, "model.yaml"))
    assert config.network.flops((64, 32)) == 2 * per_pixel * 64 * 32
    more = config.with_classes(3).network.flops((64, 32)) - config.network.flops((64, 32))
    assert more == 2 * (2 * 16 * 8 * 4 + 2 * 8 * 4 * 2)


@pytest.mark.parametrize("name", PUBLISHED)
def test_cost_against_the_trainers_count(shared, name):
    side, count = PUBLISHED[name]
    flops = read_config(shared / "configs" / name).network.flops((side, side))
    assert flops / 1e9 == pytest.approx(count, rel=0.02)


def test_unknown_layers_have_no_cost_or_no_network(tmp_path):
    network = model(tmp_path, ("SPPF", "Attend")).network
    assert network.flops((64, 64)) is None
    assert (8, 16) in network.variants()
    config = read_config(saved(tmp_path, "paddle.yml"))
    assert config.network is None
    with pytest.raises(ConfigError, match="layers are not known"):
        plan_edit(config, config.levels[:1])


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_every_variant_reads_back(tmp_path, style):
    config = read_config(saved(tmp_path, "model.yaml", STYLES[style](model_text(comments=True))))
    variants = config.network.variants()
    assert variants[0] == (8, 16, 32)
    assert set(variants[1:]) == {
        *[(4, 8, 16, 32), (4, 8, 16), (4, 8)],
        *[(8, 16), (8,), (16, 32), (16,), (32,)],
    }
    for strides in variants:
        assert_variant_reads_back(config, strides, tmp_path / "out.yaml")


@pytest.mark.slow
def test_every_variant_of_the_stock_configs_reads_back(shared, tmp_path):
    names = "yolov5/yolov5s-seg.yaml", "yolov7/yolov7-tiny.yaml", "darknet/yolov4-tiny-3l.cfg"
    for name in (*names, "darknet/yolov4.cfg"):
        config = read_config(shared / "configs" / name)
        assert (8, 16) in config.network.variants()
        for strides in config.network.variants():
            assert_variant_reads_back(config, strides, tmp_path / config.path.name)


def test_dropping_p5_changes_nothing_else(tmp_path):
    config = model(tmp_path)
    lines = model_text().splitlines(keepends=True)
    del lines[-4:-1], lines[6]
    lines.insert(4, "  # anchors for --img 640\n")
    text = plan_edit(config, config.levels[:2]).after.text
    assert text == "".join(lines).replace("[17, 20, 23]", "[17, 20]")


def test_p2_comes_after_all_other_layers(tmp_path):
    text, old = written(model(tmp_path), (4, 8, 16, 32)), model_text()
    assert text[text.index("backbone") :] == old[old.index("backbone") :].replace(
        "  - [[17, 20, 23]",
        "  - [17, 1, nn.Upsample, [None, 2, nearest]]\n"
        "  - [[-1, 2], 1, Concat, [1]]\n"
        "  - [-1, 1, C3, [16, false]]  # 26 (P2/4)\n"
        "  - [[26, 17, 20, 23]",
    )


def test_layers_after_dropped_ones_keep_their_numbers(tmp_path):
    ends = "".join(f"  - [{i}, 1, Conv, [32, 3, 1]]\n" for i in (17, 20, 23))
    config = model(tmp_path, ("  - [[17, 20, 23]", f"{ends}  - [[24, 25, 26]"))
    apply_edit(plan_edit(config, config.levels[:2]))
    assert config.path.read_text().count("nn.Identity") == 3
    assert "[[24, 25], 1, Detect" in config.path.read_text()
    text = written(read_config(config.path), (8,))
    assert (text.count("nn.Identity"), text.count("[[24], 1, Detect")) == (6, 1)


@pytest.mark.parametrize(
    ("edits", "strides", "reason"),
    [
        ([], (8, 32), "only at either end"),
        ([], (8, 16, 32, 64), "next finer one"),
        ([("Detect", "ASFF_Detect")], (8, 16), "ASFF_Detect is not known"),
        ([("23], 1, Detect", "23, 4, 6, 8], 1, IAuxDetect")], (16, 32), "auxiliary"),
        ([("Detect", "Segment")], (16, 32), "depends on the finest level"),
        ([("Conv, [16, 3, 2]", "Block, [16, 2]")], (4, 8, 16, 32), "Block is not known"),
        ([("C3, [32, False]", "Mix, [32]")], (4, 8, 16, 32), "arguments of Mix"),
        ([("[17, 20, 23]", "[17, 22, 23]")], (8,), "same stride"),
    ],
)
def test_unsafe_changes_are_refused(tmp_path, edits, strides, reason):
    config = model(tmp_path, *edits)
    assert strides not in config.network.variants()
    with pytest.raises(ConfigError, match=reason):
        plan_edit(config, config.detector.with_strides(strides).levels)


def test_p6_stays_because_the_trainer_pads_to_the_coarsest_level(tmp_path):
    config = model(tmp_path, strides=(8, 16, 32, 64))
    assert {strides[-1] for strides in config.network.variants()} == {64}


def test_the_size_fits_a_backbone_that_is_coarser_than_the_levels(tmp_path):
    config = model(tmp_path)
    apply_edit(plan_edit(config, config.levels[:2]))
    assert read_config(config.path, size=336).input_size == (352, 352)


def test_darknet_without_its_first_head(tmp_path):
    config = read_config(saved(tmp_path, "net.cfg"))
    assert config.network.variants() == ((8, 16), (16,), (8,))
    edit = plan_edit(config, config.levels[:1])
    before, after = (
        DARKNET[: DARKNET.index("[convolutional]\nfilters=14")],
        DARKNET.split("\n\n")[-1],
    )
    after = after.replace("-3", "-1").replace(",  20,30,  50,40", "").replace("num=4", "num=2")
    assert edit.after.text == before + after
    assert "first 3 layers" in edit.config.trainer.advice[-1]
    assert edit.config.trainer.command.stock_weights == ()


def test_darknet_keeps_the_augmentation_of_a_dropped_last_head(tmp_path):
    config = read_config(saved(tmp_path, "net.cfg"))
    assert_variant_reads_back(config, (16,), tmp_path / "out.cfg")
    assert "[upsample]" not in (tmp_path / "out.cfg").read_text()
    assert config.with_levels(config.levels[1:]).trainer.advice == config.trainer.advice


@pytest.mark.parametrize(
    ("name", "c1", "c2", "repeats", "is_guess"),
    [
        ("yolov8n.yaml", 16, 32, 1, False),
        ("yolov8m.yaml", 64, 64, 2, False),
        ("a.yaml", 16, 32, 1, True),
    ],
)
def test_an_anchor_free_model_by_hand(tmp_path, name, c1, c2, repeats, is_guess):
    found = read_config(saved(tmp_path, name, ANCHOR_FREE))
    has_guess = any("The scale is n" in sentence for sentence in found.assumptions)
    assert (found.strides, found.classes, has_guess) == ((4,), 3, is_guess)
    half = c2 // 2
    c2f = c2 * c2 + repeats * 2 * 9 * half * half + (2 + repeats) * half * c2
    head = 9 * c2 * 64 + 9 * 64 * 64 + 64 * 64 + 2 * 9 * c2 * c2 + c2 * 3
    assert found.network.flops((4, 4)) == 2 * (4 * 27 * c1 + 9 * c1 * c2 + c2f + head)
    assert not read_config(saved(tmp_path, name, model_text())).is_anchor_free


def test_an_anchor_free_head_with_an_extra_input_is_in_doubt(tmp_path):
    text = model_text().replace("23], 1, Detect, [nc, anchors]", "23, 2], 1, DSegment, [nc, 32]")
    with pytest.raises(ConfigError, match="may not all be levels"):
        read_config(saved(tmp_path, "model.yaml", text))
