"""MM configs: nested pipelines, and bases that are packaged, imported or absent."""

import numpy as np
import pytest
from configs_support import MMYOLO, TWO_LEVELS, made_up, saved, tuned

from anchorkit.configs import apply_edit, plan_edit, read_config
from anchorkit.errors import ConfigError

STOCK = "yolov5/yolov5_m-v61_syncbn_fast_8xb16-300e_coco.py"
CHOICE = """
small = [dict(type='YOLOv5RandomAffine', scaling_ratio_range=(0.2, 0.4))]
choice = dict(type='RandomChoice', transforms=[small, [dict(type='LetterResize')]], prob=[.8, .2])
pipeline = [choice, dict(type='YOLOv5MixUp', pre_transform=[choice])]
train_dataloader = dict(dataset=dict(datasets=[dict(pipeline=pipeline), dict(pipeline=pipeline)]))
"""


def augmentation(path):
    return read_config(path).detector.preprocessing.augmentation


def test_a_choice_counts_once_with_its_chances(tmp_path):
    found = augmentation(saved(tmp_path, "a.py", MMYOLO + CHOICE))
    assert str(found) == "scale x0.2 to x0.4 (80%) or none (20%)"
    scales = found.scales(np.random.default_rng(0), 20_000)
    assert np.mean(scales == 1) == pytest.approx(0.2, abs=0.01)
    assert scales[scales < 1].mean() == pytest.approx(0.3, abs=0.01)
    alike = saved(tmp_path, "a.py", MMYOLO + CHOICE, ("[dict(type='LetterResize')]", "small"))
    assert str(augmentation(alike)) == "scale x0.2 to x0.4"


def test_batch_sizes_follow_the_input_size(tmp_path):
    resize = "dict(type='YOLOXBatchSyncRandomResize', random_size_range=(48, 144))"
    path = saved(
        tmp_path, "a.py", f"{MMYOLO}model['data_preprocessor'] = dict(batch_augments=[{resize}])"
    )
    assert str(augmentation(path)).endswith("scale x0.5 to x1.5")
    assert "random_size_range=(96, 288)" in tuned(path, size="256x192")


@pytest.mark.parametrize("base", [f"mmyolo::{STOCK}", f"../{STOCK}"])
def test_an_absent_stock_base_is_outlined(tmp_path, base):
    path = saved(tmp_path, "a.py", f"_base_ = {base!r}\n")
    config = read_config(path)
    assert (config.strides, str(augmentation(path))) == ((8, 16, 32), "scale x0.1 to x1.9")
    assert any("is the stock file" in sentence for sentence in config.assumptions)
    assert "pipeline" not in tuned(path)
    with pytest.raises(ConfigError, match=r"needs a copy of .* which was not found"):
        tuned(path, size=320)


def test_an_installed_package_is_read_but_not_imported(tmp_path, monkeypatch):
    base = tmp_path / "site/mmyolo/.mim/configs" / STOCK
    base.parent.mkdir(parents=True)
    base.write_text(MMYOLO, encoding="utf-8")
    (tmp_path / "site/mmyolo/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "site")
    path = saved(tmp_path, "a.py", f"_base_ = 'mmyolo::{STOCK}'\n")
    assert read_config(path).levels == TWO_LEVELS
    tuned(path, size=320)


@pytest.mark.parametrize(
    "change",
    [
        "model.update(dict(bbox_head=dict(head_module=dict(num_classes=5))))",
        "model.merge(dict(bbox_head=dict(head_module=dict(num_classes=5))))",
        "model.bbox_head.head_module.num_classes = 5",
    ],
)
def test_read_base(tmp_path, change):
    text = f"from a.b import YOLOv7Head\nwith read_base():\n    from .mmyolo import *\n{change}\n"
    path = saved(tmp_path, "a.py", text + "model['bbox_head']['type'] = YOLOv7Head\n")
    config = read_config(path)
    assert (config.levels, config.classes, config.head.flavour) == (TWO_LEVELS, 5, "v5")
    (tmp_path / "out").mkdir()
    apply_edit(plan_edit(config, made_up(config), output=tmp_path / "out/b.py"))
    assert "from ..mmyolo import *" in (tmp_path / "out/b.py").read_text()
    tuned(path, 3, size=320)
    assert (tmp_path / "mmyolo.py").read_text(encoding="utf-8") == MMYOLO


def test_a_change_to_one_variable_leaves_its_copies_alone(tmp_path):
    head = "model['bbox_head']"
    lines = (
        f"{head}['prior_match_thr'] = 5\nold = model\n{head}['prior_match_thr'] = 6\nmodel = old"
    )
    assert read_config(saved(tmp_path, "a.py", MMYOLO + lines)).detector.assigner.anchor_t == 5


@pytest.mark.parametrize("line", ["v{0} = 1", "model['k{0}'] = 1", "model.update(k{0}=1)"])
def test_many_assignments_stay_under_the_limit_on_copying(tmp_path, line):
    text = MMYOLO + "\n".join(map(line.format, range(3000)))
    assert read_config(saved(tmp_path, "a.py", text)).levels == TWO_LEVELS


def test_endless_copying_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="copies over"):
        read_config(saved(tmp_path, "a.py", MMYOLO + "x = []\n" + "x = x + [1]\n" * 3000))


@pytest.mark.parametrize(
    ("base", "side"),
    [("voc/yolov5_s-v61_fast_1xb64-50e_voc", 512), ("yolov5_s-v61_fast_1xb12-40e_cat", 640)],
)
def test_an_absent_base_for_another_dataset_gives_no_anchors_or_classes(tmp_path, base, side):
    path = tmp_path / "child.py"
    path.write_text(f"_base_ = 'mmyolo::yolov5/{base}.py'\n")
    with pytest.raises(ConfigError, match=r"base_sizes is missing.*was not found"):
        read_config(path)
    generator = "dict(base_sizes=[[(4, 6)], [(20, 30)], [(50, 40)]])"
    path.write_text(f"{path.read_text()}model = dict(bbox_head=dict(prior_generator={generator}))")
    config = read_config(path)
    assert (config.strides, config.input_size, config.classes) == ((8, 16, 32), (side, side), None)
