import pytest
from configs_support import TWO_LEVELS, YOLOV5, codes, saved, tuned

from anchorkit.configs import Level, plan_edit, read_config
from anchorkit.detector.assigners import BestShape, Ratio
from anchorkit.errors import ConfigError
from anchorkit.head import Head

ROWS = "\n  - [4,6, 9,8]  # fine\n  - [20,30, 50,40]  # coarse"


def edited(tmp_path, *edits):
    return saved(tmp_path, "model.yaml", None, *edits)


def test_defaults_are_shown_as_assumptions(tmp_path):
    config = read_config(edited(tmp_path))
    assert (config.levels, config.detector.assigner, config.input_size) == (
        TWO_LEVELS,
        Ratio(4),
        (640, 640),
    )
    assert str(config.detector.preprocessing.augmentation) == "scale x0.5 to x1.5"
    assert len(config.assumptions) == 2
    assert "--cfg" in config.trainer.command.words


def test_hyp(tmp_path):
    hyp = saved(tmp_path, "hyp.yaml", "anchor_t: 3\nscale: 0.2\nbox: 0.1\nanchors: 3.4\n")
    config = read_config(edited(tmp_path), hyp=hyp, size=300)
    assert (config.detector.assigner, config.loss_settings["box"]) == (Ratio(3), 0.1)
    assert (config.input_size, str(config.detector.preprocessing.augmentation)) == (
        (304, 304),
        "scale x0.8 to x1.2",
    )
    assert [(p.code, p.line) for p in config.problems] == [("hyp_overrides_anchors", 4)]
    assert "hyp.yaml:4" in str(config.problems[0])
    with pytest.raises(ConfigError, match="takes no hyp file"):
        read_config(tmp_path / "net.cfg", hyp=hyp)
    with pytest.raises(ConfigError, match="this is a hyp file"):
        read_config(hyp)
    with pytest.raises(ConfigError, match="not a hyp file"):
        read_config(config.path, hyp=config.path)


def test_yolov7_with_auxiliary_outputs(tmp_path):
    config = read_config(edited(tmp_path, ("[5, 3], 1, Detect", "[5, 3, 2, 3], 1, IAuxDetect")))
    assert (config.trainer.name, config.levels) == ("YOLOv7", TWO_LEVELS)
    assert str(config.detector.preprocessing.augmentation) == "scale x0.1 to x2"
    assert any("OTA" in sentence for sentence in config.assumptions)
    # Only the very first and very last anchor count.
    assert config.trainer.would_reverse([Level(8, [[9, 9], [1, 1]]), Level(16, [[50, 50], [8, 8]])])


def test_reversed_rows_read_as_the_trainer_uses_them(tmp_path):
    path = edited(tmp_path, (ROWS, " [[20,30, 50,40], [4,6, 9,8]]"))
    config = read_config(path)
    assert (config.levels, codes(config)) == (TWO_LEVELS, {"anchor_order"})
    assert "+anchors: [[4,6, 9,8], [20,30, 50,40]]" in plan_edit(config, config.levels).diff


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([Level(8, [[50, 50]]), Level(16, [[5, 5]])], "would reverse"),
        ([Level(8, [[5, 5]]), TWO_LEVELS[1]], "same number on each"),
        ([Level(8, [[5, 5]]), Level(32, [[9, 9]])], "strides"),
    ],
)
def test_levels_that_would_not_be_used_as_given_are_refused(tmp_path, levels, message):
    with pytest.raises(ConfigError, match=message):
        plan_edit(read_config(edited(tmp_path)), levels)


STYLES = [
    [],
    [(ROWS, " 3  # fine  # coarse")],
    [(ROWS, "\n- - 4\n  - 6\n  - 9.5  # fine\n  - 8\n- [20, 30,\n  50,  # coarse\n  40]")],
    [("anchors:", "anchors: &shapes"), ("[nc, anchors]", "[2, *shapes]")],
    [("[5, 3]", "[3, 5]"), (ROWS, "\n - [20,30, 50,40] # coarse\n - [4,6, 9,8] # fine")],
    [(ROWS, " [[4,6, 9,8],  # fine\n  [20,30, 50,40]]  # coarse")],
    [("[nc, anchors]", "[nc, [[4,6, 9,8], [20,30, 50,40]]]")],
    [("[nc, anchors]", "[nc, 2]")],
]


@pytest.mark.parametrize(
    ("size", "comment"),
    [(None, "--img 640\n"), (320, "--img 320\n"), ((256, 512), "--img 512 (input 256x512)\n")],
)
@pytest.mark.parametrize("edits", STYLES)
def test_the_input_size_is_recorded_once(tmp_path, edits, size, comment):
    path = edited(tmp_path, *edits)
    tuned(path, size=96)
    text = tuned(path, 1, size=size or 640)
    assert (text.count("# anchors for"), text.count(comment)) == (1, 1)
    config = read_config(path)
    assert config.input_size == read_config(path, size=size or 640).input_size
    assert any("as the comment" in sentence for sentence in config.assumptions)
    assert not plan_edit(config, config.levels).changed
    assert read_config(path, size=128).input_size == (128, 128)


def test_a_runs_size_beats_the_comment(tmp_path):
    path = edited(tmp_path, ("anchors:", "# anchors for --img 320\nanchors:"))
    run = saved(tmp_path, "opt.yaml", "hyp: {anchor_t: 4, scale: 0.5}\nimgsz: 512\n")
    sizes = [read_config(path, **given).input_size[0] for given in ({}, {"hyp": run})]
    assert [*sizes, read_config(path, hyp=run, size=96).input_size[0]] == [320, 512, 96]


def test_the_same_anchors_record_only_a_size_that_is_not_the_usual_one(tmp_path):
    path = edited(tmp_path)
    assert not plan_edit(read_config(path, size=640), TWO_LEVELS).changed
    after = plan_edit(read_config(path, size=320), TWO_LEVELS).after.text
    assert after == YOLOV5.replace("anchors:\n", "anchors:\n  # anchors for --img 320\n")


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("edits", STYLES)
def test_every_way_to_write_anchors(tmp_path, edits, count):
    text = tuned(edited(tmp_path, *edits), count)
    assert "# fine" in text
    assert "# coarse" in text
    assert text.startswith(YOLOV5[: YOLOV5.index("anchors:")])


def test_a_count_gives_placeholders_and_keeps_its_size_once_filled(tmp_path):
    path = edited(tmp_path, (ROWS, " 3"), ("Focus, [8, 3]", "Focus, [8, 3, 4]"))
    config = read_config(path)
    assert config.placeholders
    assert (config.head, config.strides) == (None, (32, 64))
    assert config.levels[1].anchors.round().tolist() == [[0, 1], [2, 3], [4, 5]]
    tuned(path)
    assert read_config(path).input_size == (640, 640)


def test_a_head_without_anchors_is_anchor_free(tmp_path):
    path = edited(tmp_path, ("anchors:" + ROWS, ""), ("[nc, anchors]", "[nc]"))
    assert read_config(path).is_anchor_free


def test_unknown_modules(tmp_path):
    deep = ("Focus, [8, 3]", "Focus, [8, 3, 2]")
    config = read_config(edited(tmp_path, deep, ("nn.MaxPool2d, [2]", "MP, []"), ("Concat", "Mix")))
    assert config.strides == (16, 32)
    assert "Mix" in config.assumptions[0]
    with pytest.raises(ConfigError, match=r"strides depend on Shuffle.* as model_strides"):
        read_config(edited(tmp_path, ("nn.MaxPool2d", "Shuffle")))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("anchors:" + ROWS, "")], "no anchors:"),
        ([("9,8", "9\N{FULLWIDTH COMMA}8")], "yaml:5: .*full-width"),
        ([("9,8", "9 8")], "yaml:5: found '9 8'"),
        ([(", 50,40", "")], "yaml:6: .*same number"),
        ([("50,40", "50")], "yaml:6: 3 numbers"),
        ([("\n  - [20,30, 50,40]", "")], "needs 2 rows"),
        ([("9,8]", "9,8")], "yaml:6: not valid YAML"),
        ([("nc: 2", "nc: !!python/object/apply:len [[1]]")], "yaml:1: "),
    ],
)
def test_errors_name_the_line(tmp_path, edits, message):
    with pytest.raises(ConfigError, match=message):
        read_config(edited(tmp_path, *edits))


@pytest.mark.parametrize(("flavour", "rule"), [("v5", Ratio()), ("v3", BestShape())])
def test_a_bare_head(flavour, rule):
    anchors = [[20, 30], [50, 40], [4, 6], [9, 8]]
    head = Head(flavour, anchors=anchors, strides=[16, 8], masks=[[0, 1], [2, 3]], classes=2)
    config = read_config(head, size=320)
    assert (config.levels, config.detector.assigner, config.input_size) == (
        TWO_LEVELS,
        rule,
        (320, 320),
    )
    assert config.head.strides == (8, 16)
    assert config.assumptions
    with pytest.raises(ConfigError, match="trained model"):
        plan_edit(config, config.levels)
