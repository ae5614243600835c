import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from click.testing import CliRunner
from models_support import RED_SQUARE_BOX, raw_outputs, red_square, write_onnx, write_yaml
from PIL import Image

from anchorkit.cli import detect, main
from anchorkit.head.spec import OutputLayout

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_onnx("m.onnx", names=["cat", "\x1b[31mdog"])
    for name in "a/red.png", "b/red.png":
        Path(name).parent.mkdir()
        red_square().save(name)


def run(arguments):
    return CliRunner().invoke(main, ["detect", *arguments.split()])


def test_the_table():
    result = run("m.onnx a/red.png")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "a/red.png (192x96): 1 detection" in result.stdout
    assert r"\x1b[31mdog 0.953 78.0 26.0 98.0 54.0" in " ".join(result.stdout.split())


def test_json_of_quantised_dumps():
    for index, output in enumerate(raw_outputs()):
        np.save(f"{index}.npy", (output * 4 - 3).astype(np.int8))
    write_yaml(Path("m.yaml"))
    result = run("0.npy 1.npy a/red.png --config m.yaml --quantization 0.25,-3 --json")
    (image,) = json.loads(result.stdout)["images"]
    assert (image["path"], image["size"]) == ("a/red.png", [192, 96])
    assert [(each["class_id"], each["xyxy"]) for each in image["detections"]] == [
        (1, RED_SQUARE_BOX)
    ]


def test_the_drawing_has_the_box_where_the_object_is():
    assert run("m.onnx a/red.png -o boxes.png").exit_code == 0
    drawn = np.any(np.asarray(Image.open("boxes.png")) != np.asarray(red_square()), axis=2)
    x1, y1, x2, y2 = RED_SQUARE_BOX
    assert drawn[y1:y2, [x1, x2]].all() and drawn[[y1, y2], x1:x2].all()
    assert not drawn[y1 + 3 : y2 - 2, x1 + 3 : x2 - 2].any() and not drawn[y2 + 1 :].any()


def test_several_images_of_one_name_go_into_a_folder():
    assert run("m.onnx a b/red.png -o out").exit_code == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["red-2.png", "red.png"]


@pytest.mark.parametrize("output", ["a/red.png", "a", "b/../a/red.png", "soft.png", "hard.png"])
def test_an_input_is_never_overwritten(output):
    Path("soft.png").symlink_to("a/red.png")
    Path("hard.png").hardlink_to("a/red.png")
    before = Path("a/red.png").read_bytes()
    result = run(f"m.onnx a/red.png -o {output}")
    assert result.exit_code == 2 and "would overwrite" in result.stderr
    assert Path("a/red.png").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx", "at least one image"),
        ("m.onnx none.jpg", "none.jpg: No such file"),
        ("m.onnx a/red.png m.onnx", "not an image"),
        ("a/red.png m.onnx", "expected a checkpoint or an ONNX export"),
        ("m.onnx a b -o one.jpg", "name a folder"),
        ("m.onnx a -o m.onnx", "expected a folder, or one of"),
        ("m.onnx a --quantization 0.1", "a scale and a zero point"),
    ],
)
def test_bad_input(arguments, message):
    result = run(arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_every_layout_is_offered():
    option = next(each for each in detect.command.params if each.name == "layout")
    assert tuple(option.type.choices) == get_args(OutputLayout)


def test_messages_name_flags():
    np.savez("int.npz", *(output.astype(np.int8) for output in raw_outputs()))
    np.savez("out.npz", *(1 / (1 + np.exp(-output)) for output in raw_outputs()))
    write_yaml(Path("m.yaml"))
    assert "as --config" in run("out.npz").stderr
    assert "pass --quantization" in run("int.npz --config m.yaml").stderr
    assert "pass --activated=True" in run("out.npz --config m.yaml --activated false").stderr
    assert run("out.npz --config m.yaml --activated=True").exit_code == 0
    assert "--size is 32x32" in run("m.onnx a --size 32").stderr


def test_a_stock_yamls_class_count_is_no_difference():
    write_yaml(Path("m.yaml"), classes=80)
    result = CliRunner().invoke(main, ["inspect", "m.onnx", "--config", "m.yaml"])
    assert (result.exit_code, result.stderr) == (0, "")
    assert "agrees" in result.stdout
