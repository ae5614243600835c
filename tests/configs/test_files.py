"""What holds for every trainer: bytes, backups, failures and limits."""

import os
import pickle
import random
import re

import numpy as np
import pytest
from configs_support import SAMPLES, made_up, saved, tuned

from anchorkit.configs import Config, Level, apply_edit, looks_like_config, plan_edit, read_config
from anchorkit.errors import AnchorkitError, ConfigError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")


def planned(path, **options):
    config = read_config(path)
    return plan_edit(config, made_up(config), **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    ("bom", "codec", "newline"),
    [
        ("\ufeff", "utf-8", "\r\n"),
        ("", "cp1252", "\r\n"),
        ("", "utf-8", "\r"),
        ("\ufeff", "utf-16-be", "\n"),
    ],
)
def test_encoding_and_line_ends_are_kept(tmp_path, name, bom, codec, newline):
    def encoded(text):
        return (bom + text.replace("\n", newline)).encode(codec)

    path = saved(tmp_path, name)
    want = encoded(planned(path).files[path].decode())
    path.write_bytes(encoded(SAMPLES[name]))
    config = read_config(path)
    assert looks_like_config(path)
    assert plan_edit(config, config.levels).files == {path: path.read_bytes()}
    apply_edit(planned(path))
    assert path.read_bytes() == want


@pytest.mark.parametrize("name", SAMPLES)
def test_any_allowed_counts_and_size_read_back(tmp_path, name):
    path = saved(tmp_path, name)
    is_fixed = read_config(path).trainer.fixed_counts
    for count, size in [(1, None), (4, 96 if name == "yolo2.json" else "96x160"), (2, 320)]:
        tuned(path, None if is_fixed else count, size=size)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_typos_give_a_result_or_a_clear_error(tmp_path, name):
    rng = random.Random(name)
    words = re.findall(r"\w+|\s+|.", SAMPLES[name])
    slips = ["", "0", "-1", "1e99", "2.5", "x", "[]", "{}", ",", "\n", "null", "''", "#"]
    outcomes = set()
    for _ in range(40):
        at = rng.randrange(len(words))
        path = saved(tmp_path, name, "".join([*words[:at], rng.choice(slips), *words[at + 1 :]]))
        try:
            config = read_config(path)
            assert np.all(
                config.detector.preprocessing.augmentation.scales(np.random.default_rng(0), 9) > 0
            )
            outcomes.add(plan_edit(config, made_up(config)).changed)
        except AnchorkitError as error:
            assert str(tmp_path) in str(error)
            outcomes.add("error")
    assert outcomes == {True, "error"}


def test_backups_are_never_overwritten(tmp_path):
    path = saved(tmp_path, "net.cfg")
    second = tuned(path)
    config = read_config(path)
    assert apply_edit(plan_edit(config, config.levels)).paths == ()
    written = apply_edit(plan_edit(config, made_up(config, 3)))
    assert written.paths == (path,)
    assert [(b.name, b.read_text()) for b in written.backups] == [("net.cfg.bak.1", second)]
    assert (tmp_path / "net.cfg.bak").read_text() == SAMPLES["net.cfg"]


def test_output_leaves_the_config_alone(tmp_path):
    path = saved(tmp_path, "net.cfg")
    before = contents(tmp_path)
    edit = planned(path, output=tmp_path / "new.cfg")
    assert apply_edit(edit).backups == ()
    assert contents(tmp_path) == before | {"new.cfg": edit.files[tmp_path / "new.cfg"]}
    with pytest.raises(ConfigError, match="folder does not exist"):
        planned(path, output=tmp_path / "no/new.cfg")
    with pytest.raises(ConfigError, match="not a plain file"):
        apply_edit(planned(path, output=tmp_path))


@posix_only
def test_links_and_permissions_are_kept(tmp_path):
    path, link = saved(tmp_path, "net.cfg"), tmp_path / "link.cfg"
    path.chmod(0o640)
    link.symlink_to(path)
    (backup,) = apply_edit(planned(link)).backups
    assert link.is_symlink()
    assert path.read_text() != SAMPLES["net.cfg"]
    assert path.stat().st_mode & 0o777 == backup.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failure_leaves_every_file_as_it_was(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(28, "No space left on device")

    edit = planned(saved(tmp_path, "net.cfg"))
    before = contents(tmp_path)
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(ConfigError, match="No space left"):
        apply_edit(edit)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("touched", ["paddle.yml", "paddle_child.yml"])
def test_a_file_changed_since_reading_is_refused(tmp_path, touched):
    edit = planned(saved(tmp_path, "paddle_child.yml"))
    saved(tmp_path, touched, SAMPLES[touched] + "# more\n")
    with pytest.raises(ConfigError, match="changed since"):
        apply_edit(edit)


LIMITS = {
    "size": ("[net]\n" + "#" * 2**20, "too large"),
    "yaml nesting": ("backbone: " + "[" * 2000 + "]" * 2000, "levels deep"),
    "yaml cycle": ("backbone: &a [*a]", "levels deep"),
    "aliases": (
        "backbone: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(50)),
        "too large",
    ),
    "variables": ("model = [1]\n" + "model = model + model\n" * 50, "too large"),
    "python nesting": ("model = " + "[" * 2000 + "]" * 2000, "not valid Python|too deep"),
    "empty": ("", "is empty"),
    "other": ("hello", "not a config"),
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.slow
def test_limits(tmp_path, limit):
    text, message = LIMITS[limit]
    with pytest.raises(ConfigError, match=message):
        read_config(saved(tmp_path, "config", text))


@pytest.mark.parametrize(
    "text",
    [
        "train: images\nnc: 1\nnames: [net]\n",
        "classes = 2\ntrain = train.txt\n",
        '{"images": [], "annotations": []}',
        "0 0.5 0.5 0.1 0.1\n",
        "a.jpg 1,2,3,4,0 1,2,3,4,0 1,2,3,4,0\n",
        "1,2,3,4,5,6,7,8,9,10\n" * 2,
    ],
)
def test_datasets_do_not_look_like_configs(tmp_path, text):
    assert not looks_like_config(saved(tmp_path, "data", text))
    assert not looks_like_config(tmp_path)


@pytest.mark.parametrize("anchors", [[], [[1, 0]], [[1, np.nan]], [1, 2], [[1, 2], [3]]])
def test_a_level_needs_positive_pairs(anchors):
    with pytest.raises(ConfigError, match="positive width and height"):
        Level(8, anchors)


@pytest.mark.parametrize(
    ("codec", "comment"),
    [
        ("gbk", "锚框的大小 单位是像素"),
        ("cp932", "アンカーの大きさを表示する"),
        ("cp1251", "размеры якорей в пикселях"),
        ("cp1252", "tamaño de la señal"),
        ("utf-16-le", "锚框"),
    ],
)
def test_a_diff_shows_comments_in_their_own_letters(tmp_path, codec, comment):
    path = tmp_path / "net.cfg"
    path.write_bytes(SAMPLES["net.cfg"].replace("anchors", f"# {comment}\nanchors").encode(codec))
    edit = planned(path)
    assert comment in edit.diff
    assert comment.encode(codec) in edit.files[path]


@pytest.mark.parametrize("odd", [b"\x87\x90", b"\xff\x81", "señal".encode()])
def test_bytes_that_the_encoding_would_change_are_kept(tmp_path, odd):
    path, comment = tmp_path / "net.cfg", "# アンカーの大きさを表示する".encode("cp932") + odd
    path.write_bytes(SAMPLES["net.cfg"].encode() + comment)
    assert planned(path).files[path].endswith(comment)


@pytest.mark.parametrize("name", SAMPLES)
def test_another_size_does_not_parse_the_file_again(tmp_path, monkeypatch, name):
    path = saved(tmp_path, name)
    config, want = pickle.loads(pickle.dumps(read_config(path))), read_config(path, size=500)
    monkeypatch.setattr("anchorkit.configs.read.module_for", None)
    found = read_config(read_config(config, size=64), size=500)
    assert found.detector.preprocessing == want.detector.preprocessing
    assert (found.assumptions, found.trainer) == (want.assumptions, want.trainer)


def test_a_config_made_by_hand_takes_another_size(tmp_path):
    read = read_config(saved(tmp_path, "net.cfg"))
    made = Config(path=tmp_path / "none", trainer=read.trainer, detector=read.detector, classes=3)
    found = read_config(made, size=100)
    assert (found.input_size, found.classes, found.levels) == ((112, 112), 3, read.levels)
