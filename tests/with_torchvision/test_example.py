"""`examples/retinanet.py`, from files to a checkpoint that can be loaded again."""

import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("torchvision")

import torch
from PIL import Image

import anchorkit as ak

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
def test_it_trains_and_saves_the_lines(detection, tmp_path, monkeypatch, capsys, stock):
    for i in range(40):
        Image.new("RGB", (128, 96)).save(tmp_path / f"{i}.png")
        rows = (f"{j % 2} 0.5 0.{j + 1} 0.{30 + i} 0.06\n" for j in range(8))
        (tmp_path / f"{i}.txt").write_text("".join(rows))
    options = ["--size=96", "--steps=2", "--batch-size=1", *["--stock-anchors"] * stock]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), f"--save={tmp_path}/net.pt", *options])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "retinanet.py"), run_name="__main__")
    assert "mAP50 " in capsys.readouterr().out

    saved, model = torch.load(tmp_path / "net.pt"), detection.retinanet_resnet50_fpn()
    exec(saved["lines"], {"model": model})
    model.load_state_dict(saved["state_dict"])
    assert (model.transform.min_size[-1], model.transform.max_size) == (96, 96)
    config, named = map(ak.read_config, [model, "torchvision:retinanet_resnet50_fpn"])
    assert (config.classes, config.levels == named.levels) == (2, stock)
