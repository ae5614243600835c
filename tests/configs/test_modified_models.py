"""Strides of models with modules that only a fork defines. The answers are counted by hand."""

import json
import random
from pathlib import Path

import pytest
from cli_support import run
from configs_support import DARKNET, codes, made_up, saved
from graph_support import DOWN, UP, model_text
from models_support import write_onnx

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.errors import AnchorkitError, ConfigError

WILD = Path(__file__).parent / "wild"
CASES = [*sorted(WILD.glob("yaml-*")), WILD / "cfg-bare-reorg", WILD / "cfg-depthwise-sections"]
STEM = "Conv, [8, 3, 2]"


def read(tmp_path, *edits, text=None, **options):
    return read_config(saved(tmp_path, "model.yaml", text or model_text(), *edits), **options)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_published_kinds(case, monkeypatch):
    expected = json.loads((case / "expected.json").read_text(encoding="utf-8"))
    monkeypatch.chdir(case)
    result = run(*expected["args"], "--json")
    assert result.exit_code in expected["exit"], result.stderr
    if result.exit_code:
        assert all(word in result.stderr for word in expected.get("stderr_has", ()))
    else:
        found = json.loads(result.stdout)
        found |= {"strides": [level["stride"] for level in found["levels"]]}
        found |= {"anchors": [level["anchors"] for level in found["levels"]]}
        wanted = {key: expected[key] for key in ("strides", "anchors") if key in expected}
        wanted |= expected.get("json", {})
        assert {key: found[key] for key in wanted} == wanted
        assert [p["code"] for p in found["problems"]] == expected.get("problem_codes", [])


@pytest.mark.parametrize("seed", range(60))
def test_renaming_modules_never_changes_the_strides(tmp_path, seed):
    rng = random.Random(seed)
    strides = rng.choice([(8, 16, 32), (16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (4, 8, 16)])
    text = model_text(strides, comments=True)
    for old, new in (("Conv", "Block"), ("C3", "Mixer"), (UP, "Up, []"), ("Concat", "Fuse")):
        share = rng.choice([0, 0.5, 1])
        first, *rest = text.split(old)
        text = first + "".join((new if rng.random() < share else old) + part for part in rest)
    assert read(tmp_path, text=text).strides == strides


def test_the_usual_coarsest_stride_is_a_stated_assumption(tmp_path):
    config = read(tmp_path, (STEM, "MyStem, [8]"))
    assert config.strides == (8, 16, 32)
    assert "MyStem" in config.assumptions[0]
    assert "stride 32, as is usual" in config.assumptions[0]


def test_strides_that_the_graph_forces_need_no_assumption(tmp_path):
    config = read(tmp_path, (f"[-1, 1, {DOWN.format(64)}]", "[-1, 1, Pool, []]"))
    assert config.strides == (8, 16, 32)
    assert not any("Pool" in sentence for sentence in config.assumptions)


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (8, 16, 32, 64)])
def test_p2_or_p6_is_in_doubt_until_the_user_says(tmp_path, strides):
    # The stem may shrink the image by 2 or by 4.
    text = model_text((4, 8, 16, 32)).replace("Conv", "Block")
    with pytest.raises(ConfigError, match=r"yaml:\d+: the strides depend on Block.*model_strides"):
        read(tmp_path, text=text)
    config = read(tmp_path, text=text, model_strides=strides[::-1])
    assert config.strides == read_config(config, size=320).strides == strides
    apply_edit(plan_edit(config, made_up(config)))
    as_text = ",".join(map(str, strides))
    assert read_config(config.path, model_strides=as_text).levels == made_up(config)


def test_a_head_that_goes_below_an_unknown_backbone_is_in_doubt(tmp_path):
    extra = ("  - [[17, 20, 23]", f"  - [-1, 1, {DOWN.format(64)}]\n  - [[20, 23, 24]")
    stem = (f"{STEM}]\n  - [-1, 1, {DOWN.format(16)}", "MyStem, [8]]\n  - [-1, 1, Conv, [16]")
    with pytest.raises(ConfigError, match="depend on MyStem"):
        read(tmp_path, extra, stem)


def test_a_module_with_a_stride_is_not_assumed_to_keep_the_grid(tmp_path):
    with pytest.raises(ConfigError, match="Involution may halve the grid"):
        read(
            tmp_path, ("  - [[17, 20, 23]", "  - [-1, 1, Involution, [8, 3, 2]]\n  - [[17, 20, 24]")
        )


@pytest.mark.parametrize("comments", [False, True])
@pytest.mark.parametrize(
    "stem", ["ODConv, [8, 3, 1]", "PatchEmbed, [8, 4, 4]", "PatchEmbed, [8, 7, 4]", "Patch, [8, 4]"]
)
def test_a_first_layer_is_not_read_against_its_own_arguments(tmp_path, stem, comments):
    with pytest.raises(ConfigError, match=r"yaml:\d+: .*(ODConv|Patch).*model_strides"):
        read(tmp_path, (STEM, stem), text=model_text(comments=comments))


def test_a_comment_that_agrees_with_the_arguments_is_believed(tmp_path):
    text = model_text(comments=True).replace("P5/32", "P4/16")
    assert read(tmp_path, (STEM, "ODConv, [8, 3, 1]"), text=text).strides == (4, 8, 16)


def test_a_comment_that_names_other_levels_than_the_guess_is_a_doubt(tmp_path):
    stem = (STEM, "MyStem, [8]")
    with pytest.raises(ConfigError, match=r"the comment says \[4, 8, 16\]"):
        read(tmp_path, stem, ("anchors]]", "anchors]]  # Detect(P2, P3, P4)"))
    left_over = ("anchors]]", "anchors]]  # Detect(P3, P4, P5)")
    assert read(tmp_path, left_over, text=model_text((4, 8, 16))).strides == (4, 8, 16)


def test_a_shallow_model_with_an_attention_block_is_not_taken_for_a_usual_one(tmp_path):
    with pytest.raises(ConfigError, match="depend on Attend"):
        read(tmp_path, ("C3, [16]", "Attend, []"), text=model_text((4, 8, 16)))


def test_strides_from_a_trained_model_win_over_the_layers(tmp_path):
    write_onnx(tmp_path / "model.onnx")
    config = read(tmp_path, text=model_text((16, 32)), model_strides=tmp_path / "model.onnx")
    assert config.strides == (8, 16)
    assert "the layers suggest [16, 32]" in config.assumptions[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [([8, 16], "3 levels"), ([], "no strides"), ([0, 8, 16], "whole number"), (8, "is a int")],
)
def test_bad_model_strides(tmp_path, given, message):
    with pytest.raises(AnchorkitError, match=message):
        read(tmp_path, model_strides=given)


def test_model_strides_cannot_change_another_trainers_model(tmp_path):
    with pytest.raises(ConfigError, match=r"strides are \[8, 16\]; leave out model_strides"):
        read_config(saved(tmp_path, "net.cfg"), model_strides=[16, 32])


def test_a_backbone_in_one_row_takes_five_layer_numbers(tmp_path):
    text = (
        "nc: 1\nanchors: 3\nbackbone:\n- [-1, 1, resnet18, [False]]\nhead:\n"
        f"- [-1, 1, {UP}]\n- [[-1, 3], 1, Concat, [1]]\n- [[6, 4], 1, Detect, [nc, anchors]]\n"
    )
    assert read(tmp_path, text=text).strides == (16, 32)


def test_miscounted_inputs_stay_a_problem_after_writing(tmp_path):
    config = read(tmp_path, ("[17, 20, 23]", "[17, 22, 23]"))
    assert codes(config) == codes(config.with_levels(config.levels)) == {"repeated_stride"}


def test_a_join_of_different_strides_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="joins strides 16, 8"):
        read(tmp_path, ("[-1, 6]", "[-1, 4]"))


@pytest.mark.parametrize(
    "head", ["Segment, [nc, 32, 256]", "OBB, [nc, 1]", "Pose, [nc, [17, 3]]", "Detect, [nc]"]
)
def test_anchor_free_heads_ignore_a_left_over_list(tmp_path, head):
    assert read(tmp_path, ("Detect, [nc, anchors]", head)).is_anchor_free


def test_an_unknown_darknet_section_that_may_shrink_the_grid(tmp_path):
    path = saved(tmp_path, "net.cfg", DARKNET, ("[maxpool]", "[dwt]\n[maxpool]"), ("1, 1", "1, 2"))
    with pytest.raises(ConfigError, match=r"cfg:11: \[dwt\].*stride=2"):
        read_config(path)
    path.write_text(path.read_text().replace("[dwt]", "[dwt]\nstride=2"))
    assert read_config(path).strides == (16, 32)


def backbone_text(*rows):
    """A top-down neck on `rows`. It joins those that start with a star."""
    taps = [i for i, row in enumerate(rows) if row[0] == "*"]
    lines, outputs = [f"[-1, 1, {row.lstrip('*')}]" for row in rows], [taps[-1]]
    for tap in taps[-2::-1]:
        lines += [f"[-1, 1, {UP}]", f"[[-1, {tap}], 1, Concat, [1]]"]
        outputs.insert(0, len(lines) - 1)
    lines.append(f"[{outputs}, 1, Detect, [nc, anchors]]")
    backbone, head = ", ".join(lines[: len(rows)]), ", ".join(lines[len(rows) :])
    return f"nc: 1\nanchors: 3\nbackbone: [{backbone}]\nhead: [{head}]\n"


@pytest.mark.parametrize(
    "halving",
    [
        "GhostConv, [16, 2, 3, 2]",
        "RepConv, [16, 2]",
        "DWConv, [16, 1, 3, 2]",
        "Bottleneck, [16, 2]",
    ],
)
def test_a_stock_name_with_other_arguments_is_a_forks_module(tmp_path, halving):
    assert read(tmp_path, (DOWN.format(16), halving)).strides == (8, 16, 32)


def test_a_block_that_must_shrink_the_grid_in_one_place_does_so_in_another(tmp_path):
    text = backbone_text(STEM, "CSPStage, [8]", *["*CSPStage, [8]"] * 3)
    assert read(tmp_path, text=text).strides == (8, 16, 32)


@pytest.mark.parametrize("strides", [(4, 8, 16), (8, 16, 32), (16, 32, 64)])
def test_the_argument_that_fits_the_neck_is_the_stride(tmp_path, strides):
    steps = [2] * (strides[0].bit_length() - 2) + [1, 2, 1, 2, 1]
    rows = [f"Mobile, [8, {20 + i}, {step}, 1]" for i, step in enumerate(steps)]
    rows[-5::2] = [f"*{row}" for row in rows[-5::2]]
    config = read(tmp_path, text=backbone_text(STEM, *rows))
    assert config.strides == strides
    assert "argument of Mobile" in config.assumptions[0]


def test_a_reduction_of_4_is_no_stride(tmp_path):
    with pytest.raises(ConfigError, match="depend on SE"):
        read(tmp_path, ("C3, [16]", "SE, [16, 4]"), text=model_text((8, 16)))


def test_an_unknown_module_between_two_levels_makes_the_coarser_one(tmp_path):
    config = read(tmp_path, ("  - [[17, 20, 23]", "  - [-1, 1, Down, [8]]\n  - [[20, 23, 24]"))
    assert (config.strides, config.problems) == ((16, 32, 64), ())


@pytest.mark.parametrize("arguments", ["anchors, nc", "nc, 256, anchors"])
def test_a_heads_arguments_are_found_by_name(tmp_path, arguments):
    config = read(tmp_path, ("Detect, [nc, anchors]", f"MyDetect, [{arguments}]"))
    assert (config.levels, config.classes) == (read(tmp_path).levels, 2)


def test_a_neck_between_backbone_and_head(tmp_path):
    config = read(tmp_path, ("head:", "neck:"), ("  - [[17,", "head:\n  - [[17,"))
    assert config.strides == (8, 16, 32)
    assert plan_edit(config, config.levels[:2]).after.text.count("Concat") == 3


def test_a_second_image(tmp_path):
    text = backbone_text(STEM, STEM, STEM, f"*{STEM}", f"*{STEM}")
    row = f"[-1, 1, {STEM}]"
    text = text.replace(f"{row}, {row}", f"{row}, [-4, 1, {STEM}]", 1)
    config = read(tmp_path, text=text)
    assert (config.strides, config.network.variants()) == ((8, 16), ((8, 16),))
    with pytest.raises(ConfigError, match="reads a second image"):
        read(tmp_path, ("-4, 1, Conv, [8", "-4, 1, Conv, [4"), text=text)


def test_yolov9s_fusion_has_the_grid_of_its_last_input(tmp_path):
    extra = ("  - [[17, 20, 23]", "  - [[23, 20, 17], 1, CBFuse, [[0, 0]]]\n  - [[24, 20, 23]")
    config = read(tmp_path, extra)
    assert config.strides == (8, 16, 32)
    assert not any("CBFuse" in sentence for sentence in config.assumptions)


def test_a_head_can_be_dropped_behind_unknown_sections(tmp_path):
    text = (WILD / "cfg-depthwise-sections/mobile.cfg").read_text(encoding="utf-8")
    config = read_config(saved(tmp_path, "net.cfg", text.replace("[depthwise]", "[depth-wise]")))
    apply_edit(plan_edit(config, config.levels[1:]))
    assert read_config(config.path).levels == config.levels[1:]
