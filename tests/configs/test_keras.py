import json

import pytest
from configs_support import NINE, codes, made_up, saved, tuned

from anchorkit.configs import Level, plan_edit, read_config
from anchorkit.errors import ConfigError


def test_tiny_shares_an_anchor_and_disables_the_unused_one(tmp_path):
    path = saved(tmp_path, "tiny.txt", "4,6, 9,8, 10,12, 20,30, 50,40, 45,60\n")
    config = read_config(path)
    assert (config.strides, codes(config)) == ((16, 32), {"unused_anchor", "shared_anchor"})
    levels = [Level(16, [[5, 5], [8, 8], [10, 20]]), Level(32, [[40, 20], [50, 50], [70, 70]])]
    assert plan_edit(config, levels).files == {path: b"1,1, 5,5, 8,8, 40,20, 50,50, 70,70\n"}
    tuned(path)


def test_experiencor_sizes_follow_the_override(tmp_path):
    path = saved(tmp_path, "config.json")
    config = read_config(path)
    assert (config.head.classes, config.input_size) == (2, (128, 128))
    model = json.loads(tuned(path, size=256))["model"]
    assert (model["min_input_size"], model["max_input_size"]) == (128, 256)
    assert model["anchors"][:2] == [25, 16]


@pytest.mark.parametrize("name", ["anchors.txt", "config.json"])
def test_counts_are_fixed(tmp_path, name):
    config = read_config(saved(tmp_path, name))
    with pytest.raises(ConfigError, match=r"exactly \[3, 3, 3\]"):
        config.with_levels([Level(level.stride, level.anchors[:2]) for level in made_up(config)])
    with pytest.raises(ConfigError, match="8 anchors"):
        read_config(saved(tmp_path, name, None, (", 200,210", "")))


def test_a_missing_comma_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="txt:1: found '8 10'"):
        read_config(saved(tmp_path, "anchors.txt", NINE, ("8, 10", "8 10")))
