import zlib

import numpy as np
import pytest
from PIL import Image

import anchorkit as ak
from anchorkit.geometry.placement import Placement
from anchorkit.inference.images import Frame, image_paths, network_input, save_drawing


def open_image(path):
    return Frame(str(path)).pixels


@pytest.mark.parametrize(
    ("convention", "row", "grey"),
    [("v5", [0, 30, 90, 120], 114), ("darknet", [0, 40, 80, 120], 127.5)],
)
def test_enlarging_by_hand(convention, row, grey):
    image = Image.fromarray(np.array([[0, 120]], np.uint8))
    pixels = network_input(image, Placement(convention, (2, 1), (4, 5), letterbox=True))
    expected = [[grey] * 4, row, row, [grey] * 4, [grey] * 4]
    np.testing.assert_allclose(pixels[..., 0] * 255, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("size_wh", "crc"), [((32, 24), 2566186520), ((320, 147), 821547138), ((100, 200), 121726262)]
)
def test_resizing_gives_the_bytes_of_opencv(size_wh, crc):
    """The checksums are those of cv2.resize in OpenCV 5.1."""
    image = Image.fromarray(
        (np.arange(97 * 211 * 3) ** 2 % 251).astype(np.uint8).reshape(97, 211, 3)
    )
    pixels = network_input(image, Placement("v5", image.size, size_wh, letterbox=False))
    assert zlib.crc32((pixels * 255).round().astype(np.uint8).tobytes()) == crc


def test_darknets_shrinking_matches_torch():
    torch = pytest.importorskip("torch")
    image = np.random.default_rng(0).integers(0, 256, (97, 211, 3), dtype=np.uint8)
    pixels = network_input(Image.fromarray(image), Placement("darknet", (211, 97), (32, 24), False))
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(image).permute(2, 0, 1)[None].double(),
        (24, 32),
        mode="bilinear",
        align_corners=True,
    )
    np.testing.assert_allclose(pixels * 255, expected[0].permute(1, 2, 0), atol=1e-3)


@pytest.mark.parametrize(
    ("mode", "value", "name"),
    [
        ("L", 200, "a.png"),
        ("I;16", 200 << 8, "a.png"),
        ("RGBA", (200,) * 4, "a.png"),
        ("CMYK", (55, 55, 55, 0), "a.tif"),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, value, name):
    Image.new(mode, (3, 2), value).save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((0, 0)) == (200, 200, 200)


def test_a_folder_gives_the_images_that_datasets_accept(tmp_path):
    image = Image.new("RGB", (3, 2))
    image.save(tmp_path / "a.jfif", "JPEG")
    image.save(tmp_path / "b.MPO", "MPO", save_all=True, append_images=[image])
    image.save(tmp_path / "c.jp2")
    image.save(tmp_path / "d.eps")
    assert [open_image(path).size for path in image_paths([tmp_path])] == [(3, 2)] * 3
    with pytest.raises(ak.AnchorkitError, match="not an image"):
        open_image((tmp_path / "d.eps").rename(tmp_path / "d.jpg"))


def test_an_image_that_is_cut_short(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:900])
    with pytest.raises(ak.AnchorkitError, match=r"a.jpg: not an image"):
        open_image(tmp_path / "a.jpg")


def test_boxes_are_drawn_on_a_webp_image(tmp_path):
    Image.new("RGB", (64, 64)).save(source := tmp_path / "a.webp")
    found = ak.Detections(np.array([[8.0, 20, 56, 60]]), np.array([0.9]), np.array([0]))
    save_drawing(source, found, ["cat"], tmp_path / "a.png")
    assert max(Image.open(tmp_path / "a.png").getpixel((8, 50))) == 255
