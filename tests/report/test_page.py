import base64
import io
import os
import re
import shutil

import numpy as np
import pytest
from cli_support import run, write_voc
from fitting_support import cloud
from PIL import Image
from tuning_support import config, dataset, sizes

import anchorkit as ak
from anchorkit.cli.demo import write_demo

HOSTILE = "<script>alert(1)</script><img src=x.png> 猫 $x_1$ {{7*7}}"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.mark.parametrize("command", ["fit", "check", "tune"])
def test_the_page_stands_alone_and_names_stay_text(browser, tmp_path, command):
    labels, report = (
        write_voc(tmp_path / "voc", sizes(40, (300, 8), 0.1), HOSTILE),
        tmp_path / "page.html",
    )
    rest = ["-k", "2-4"] if command == "fit" else [write_demo(tmp_path)[1]]
    assert run(command, labels, *rest, "--report", report).exit_code == (command == "check")

    tab, events = browser.new_page(viewport={"width": 375, "height": 700}), []
    for event in "console", "pageerror", "dialog":
        tab.on(event, lambda what: events.append(str(what)))
    tab.on("request", lambda request: events.append(request.url))
    tab.goto(report.as_uri())
    assert [event for event in events if not event.startswith("data:")] == [report.as_uri()]
    assert HOSTILE in tab.inner_text("body")
    assert tab.locator("script").count() == 0
    assert tab.locator("p").first.inner_text().startswith(("Mean IoU", "Verdict: change"))
    assert tab.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 3
    assert tab.evaluate("document.documentElement.scrollWidth") <= 375
    assert (command != "fit") == ("Changes to the config" in tab.inner_text("body"))


def test_a_million_boxes_of_many_classes_make_a_small_page(tmp_path):
    n = 1_000_000
    boxes = ak.Boxes.from_arrays(
        np.hstack([np.full((n, 2), 320), np.minimum(cloud(n), 600)]),
        image_wh=(640, 640),
        class_id=np.arange(n) % 5000,
        class_names=[f"{i} {'<' * 500}" for i in range(5000)],
    )
    ak.save_report(ak.tune(boxes, config("v5"), force=True), tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 2_000_000


def test_the_main_figure_is_saved_in_the_format_of_its_name(tmp_path):
    labels = write_voc(tmp_path / "voc", [(9, 9)])
    for name in "a.PNG", "a.svg":
        assert run("fit", labels, "-k1", "--plot", tmp_path / name).exit_code == 0
    with Image.open(tmp_path / "a.PNG") as picture:
        assert picture.format == "PNG"
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_results_show_themselves_in_a_notebook():
    fit = ak.fit(cloud(50), 3)
    assert f"Mean IoU {fit.mean_iou:.4f}" in fit._repr_html_()
    assert "Choosing k" in ak.sweep(cloud(50), [2, 3])._repr_html_()
    assert "Verdict: keep" in ak.check(dataset(sizes(80, 90)), config("v5"))._repr_html_()


def test_a_thumbnail_keeps_the_upper_bits_of_a_16_bit_image(tmp_path):
    labels = write_voc(tmp_path / "voc", [(40, 20)], image_wh=(200, 100))
    Image.fromarray(np.full((100, 200), 100 << 8, np.uint16)).save(labels / "0.png")
    run("fit", labels, "-k1", "--report", page := tmp_path / "page.html", "--thumbnails")
    (jpeg,) = re.findall(r'image/jpeg;base64,([^"]+)', page.read_text("utf-8"))
    assert Image.open(io.BytesIO(base64.b64decode(jpeg))).getpixel((64, 64)) == (100, 100, 100)


def test_thumbnails_show_the_box_and_are_there_only_when_asked(tmp_path):
    labels = write_voc(tmp_path / "voc", [(40, 20)], image_wh=(200, 100))
    image = Image.new("RGB", (200, 100), "black")
    image.paste("blue", (0, 0, 40, 20))
    image.save(labels / "0.png")
    page = tmp_path / "page.html"
    run("fit", labels, "-k1", "--report", page)
    assert "image/jpeg" not in page.read_text("utf-8")
    run("fit", labels, "-k1", "--report", page, "--thumbnails")
    (jpeg,) = re.findall(r'image/jpeg;base64,([^"]+)', page.read_text("utf-8"))
    crop = np.array(Image.open(io.BytesIO(base64.b64decode(jpeg))))
    assert crop[64, 64] == pytest.approx([0, 0, 255], abs=20)
    assert crop[110, 64] == pytest.approx([0, 0, 0], abs=20)
