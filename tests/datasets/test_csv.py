"""CSV files that are read in many blocks."""

import csv
import zipfile

import numpy as np
import pytest

from anchorkit.datasets import parsing, read_boxes
from anchorkit.datasets.formats import tables
from anchorkit.errors import DatasetError

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


@pytest.fixture
def as_if_long(monkeypatch):
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(parsing, "_BLOCK_BYTES", 500)


def test_a_cell_may_hold_a_long_mask(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_text(f"file,x1,y1,x2,y2,mask\na.jpg,1,1,9,5,{'7 ' * limit}\n")
    assert read_boxes(tmp_path / "a.csv").wh.tolist() == [[8, 4]]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_long_file_with_odd_rows(tmp_path, as_if_long, encoding, line_end):
    lines = [
        f"{i % 50}.jpg,900,900,{'car' + ' ' * 99 * (i < 99)},0,0,{i + 1},9" for i in range(800)
    ]
    odd = {
        200: "7.jpg,900,900,car,0,0,8,9",
        300: "7.jpg,900,900,car,0,0",
        400: "Total,,,,1,2,3,4",
        500: ",900,900,car,1,2,3,4",
        600: '" 7.jpg",900,900,"Größe, 5"" Nägel",0,0,950,9,,',
        700: "empty.jpg",
    }
    for i, line in odd.items():
        lines[i] = line
    content = ("Export\n" + HEADER + "\n".join(lines)).replace("\n", line_end)
    (path := tmp_path / "a.csv").write_bytes(content.encode(encoding))
    reports = []
    boxes = read_boxes(path, progress=lambda *report: reports.append(report))

    kept = [i for i in range(800) if i not in odd or i == 600]
    assert boxes.wh.tolist() == [[900 if i == 600 else i + 1, 9] for i in kept]
    assert boxes.image_names == (*(f"{i}.jpg" for i in range(50)), "empty.jpg")
    assert boxes.image_index.tolist() == [7 if i == 600 else i % 50 for i in kept]
    assert boxes.class_names == ('Größe, 5" Nägel', "car")
    assert boxes.class_id.tolist() == [i != 600 for i in kept]
    assert boxes.class_id.dtype == boxes.image_index.dtype == np.intp
    found = [(problem.code, problem.line) for problem in boxes.problems]
    assert found == [("bad_row", 303), ("bad_row", 503), ("duplicate", 203), ("clipped", 603)]
    assert reports == sorted(reports) and reports[-1] == (path.stat().st_size,) * 2


def test_splits_and_centres_in_a_long_file_in_an_archive(tmp_path, as_if_long):
    lines = [
        f"{'val' if i % 3 else 'train'},{i}.jpg,600,600,{599 - i / 2},5,{i + 2},4\n"
        for i in range(500)
    ]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "split,filename,width,height,x,y,w,h\n" + "".join(lines))
    boxes = read_boxes(tmp_path / "a.zip")
    assert boxes.cxcywh.tolist() == [[599 - i / 2, 5, i + 2, 4] for i in range(0, 500, 3)]
    assert boxes.image_names == tuple(f"{i}.jpg" for i in range(0, 500, 3))


@pytest.mark.parametrize(
    ("limit", "message"),
    [(10**6, "a quote is left open"), (2_000, "field larger than field limit")],
)
def test_a_quote_left_open_in_a_long_file(tmp_path, as_if_long, monkeypatch, limit, message):
    monkeypatch.setattr(tables, "CSV_CELL_CHARACTERS", limit)
    row = "a.jpg,200,100,car,10,20,50,40\n"
    (tmp_path / "a.csv").write_text(HEADER + row * 200 + row.replace("car", '"car') + row * 200)
    with pytest.raises(DatasetError, match=f"line 202: {message}"):
        read_boxes(tmp_path / "a.csv")
