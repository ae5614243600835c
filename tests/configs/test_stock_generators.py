"""The stock configs of MMDetection and Detectron2, against what their own loaders give."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from generator_support import GOLDEN, assert_matches_golden, assigner_of, golden

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.detector.augmentation import Scale

FRAMEWORKS = ("detectron2", "mmdetection")


@pytest.fixture(scope="module")
def stock(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generators") / "configs"
    return shutil.copytree(shared / "generators" / "configs", folder, copy_function=shutil.copyfile)


@pytest.fixture(scope="module")
def expected(stock):
    entries = json.loads((stock / "expected.json").read_text())
    return {name: entry for name, entry in entries.items() if entry["framework"] in FRAMEWORKS}


def sizes_of(resize):
    if resize["mode"] == "stretch":
        return [tuple(resize["size"])]
    sides = resize.get("choice") or range(resize["range"][0], resize["range"][1] + 1)
    return [(resize["long_max"], side) for side in sides]


@pytest.mark.parametrize(
    "name", [path.stem for path in sorted(GOLDEN.iterdir()) if path.name.startswith(FRAMEWORKS)]
)
def test_goldens(stock, name):
    assert_matches_golden(read_config(stock / golden(name)["config"]), name)


def test_stock_configs_are_read_right(stock, expected):
    for name, entry in expected.items():
        config = read_config(stock / name)
        assert config.generator.name == entry["generator"]
        assert config.problems == (), name
        assert [base.path.resolve() for base in config.origin.bases] == [
            stock / base for base in entry["inherits"]
        ]
        for i, (level, own) in enumerate(zip(config.levels, entry["levels"], strict=True)):
            grid = config.generator.grid(i, np.array([[640.0], [640.0]]))
            assert (list(grid.step[:, 0]), list(grid.origin[:, 0])) == (
                own["stride"],
                own["origin"],
            )
            np.testing.assert_allclose(level.anchors, own["anchors"], atol=0.002)
        assigner, steps = config.detector.assigner, config.detector.preprocessing
        border = replace(assigner.border, pad_multiple=None)
        assert replace(assigner, border=border) == assigner_of(entry["matcher"]), name
        resize = entry["resize"]
        assert (config.resize, config.input_size) == (
            resize["test"]["mode"],
            *sizes_of(resize["test"]),
        )
        factors = [short / config.input_size[1] for _, short in sizes_of(resize["train"])]
        resizes = [Scale(round(min(factors), 2), max(factors))] * (len(factors) > 1)
        assert list(steps.augmentation.steps[len(entry["scale_augmentation"]) :]) == resizes
        assert (steps.padding.multiple, steps.padding.to_wh) == (resize["pad_multiple"], None)
        assert len(steps.augmentation.steps) == len(entry["scale_augmentation"]) + len(resizes)
        assert not plan_edit(config, config.levels).changed


@pytest.mark.slow
def test_new_anchors_size_and_classes_read_back(stock, expected, tmp_path):
    for name in expected:
        size = None if "ssd" in name else 512
        config = read_config(stock / name, size=size, classes=3)
        new = config.generator.with_values(
            [(part.values * 0.8).round(2) for part in config.generator.tunable()]
        )
        output = (tmp_path / "tuned").with_suffix((stock / name).suffix)
        apply_edit(plan_edit(config, new.levels, output=output))
        found = read_config(output)
        assert (found.generator, found.classes, found.problems) == (new, 3, ()), name
        assert found.detector.preprocessing == config.detector.preprocessing, name
        assert not plan_edit(read_config(output, size=size), new.levels).changed
