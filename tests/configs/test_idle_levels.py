"""The comment that explains an idle level's anchors."""

import ast

import pytest
import yaml
from configs_support import SAMPLES, made_up, saved
from tuning_support import dataset, sizes

import anchorkit as ak
from anchorkit.configs.edit import edit_to

NOTE = "# anchorkit: stride"
WITH_COMMENTS = [name for name in SAMPLES if name.endswith((".cfg", ".yaml", ".yml", ".py"))]


def write_idle(path, idle, **options):
    config = ak.read_config(path, **options)
    strides = [config.strides[i] for i in idle]
    ak.apply_edit(edit_to(config, config.with_levels(made_up(config)), None, strides))
    return path.read_bytes().decode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", WITH_COMMENTS)
def test_the_note_comes_once_and_goes_without_a_trace(tmp_path, name, newline):
    text = SAMPLES[name].replace("\n", newline)
    plain = write_idle(saved(tmp_path, name, text), [])
    path = saved(tmp_path, name, text)
    noted = write_idle(path, [-1])
    coarsest = ak.read_config(path).levels[-1]
    w, h = coarsest.anchors[0]
    assert noted.count(NOTE) == 1
    assert f"{NOTE} {coarsest.stride} is idle" in noted and f"anchors, {w:g},{h:g}" in noted
    if not name.endswith(".cfg"):
        parse = ast.dump if name.endswith(".py") else repr
        load = ast.parse if name.endswith(".py") else yaml.safe_load
        assert parse(load(noted)) == parse(load(plain))
    assert write_idle(path, [-1]) == noted
    assert write_idle(path, []) == plain


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - WITH_COMMENTS))
def test_formats_without_comments_get_none(tmp_path, name):
    assert "#" not in write_idle(saved(tmp_path, name), [-1])


def test_plan_edit_keeps_the_note_as_long_as_that_levels_anchors(tmp_path):
    path = saved(tmp_path, "model.yaml")
    write_idle(path, [-1])
    config = ak.read_config(path, size=320)
    *finer, last = config.levels
    assert ak.plan_edit(config, config.levels).files[path].decode().count(NOTE) == 1
    other = [*finer, ak.Level(last.stride, last.anchors + 1)]
    assert NOTE not in ak.plan_edit(config, other).files[path].decode()


def test_the_users_own_anchors_get_no_note(tmp_path):
    config = ak.read_config(saved(tmp_path, "model.yaml"), size=320)
    assert NOTE not in edit_to(config, config, None, config.strides[-1:]).diff


def test_the_note_does_not_break_a_continued_line(tmp_path):
    path = saved(tmp_path, "mmyolo.py", None, ("anchors = [", "anchors = \\\n  \\\n  ["))
    assert "mistake.\nanchors = \\\n" in write_idle(path, [-1])


@pytest.mark.slow
def test_tune_explains_the_level_that_it_makes_idle(tmp_path):
    path = saved(tmp_path, "model.yaml")
    ak.apply_edit(ak.tune(dataset(sizes(400, 5, 0.1)), path).plan_edit())
    assert f"{NOTE} 16 is idle" in path.read_text()
    both = dataset(sizes(300, 8), sizes(300, 120))
    ak.apply_edit(ak.tune(both, path).plan_edit())
    assert NOTE not in path.read_text()
