"""The CSV reader against Python's own `csv` and dict, and long files against short ones."""

import csv
import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorkit.datasets import limits, read_boxes, rows
from anchorkit.datasets.formats import csv_table
from anchorkit.datasets.parsing import text
from anchorkit.datasets.parsing.cells import PADDING, Cells
from anchorkit.datasets.parsing.numbers import number
from anchorkit.datasets.parsing.records import read_records
from anchorkit.datasets.parsing.vocabulary import Vocabulary
from anchorkit.errors import DatasetError

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def cells_of(texts):
    lengths = np.array([len(t.encode()) for t in texts], np.intp)
    joined = np.frombuffer("".join(texts).encode() + PADDING, np.uint8)
    return Cells(joined, lengths.cumsum() - lengths, lengths)


@pytest.fixture
def as_if_long(monkeypatch):
    """Short files then take the way of long ones: in threads, and in many blocks."""
    monkeypatch.setattr(csv_table, "_LONG_FILE_BYTES", 0)
    monkeypatch.setattr(csv_table, "_BLOCK_CHARACTERS", 500)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(rows, "_ROWS_AT_ONCE", 64)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text('"",, \naé', max_size=150), st.integers(5, 200))
def test_records_are_those_of_the_csv_module(content, block_bytes):
    reader, expected, line = csv.reader(io.StringIO(content), skipinitialspace=True), [], 1
    for record in reader:
        expected.append((line, record or [""]))
        line = reader.line_num + 1
    data = content.encode()
    blocks = [data[i : i + block_bytes] for i in range(0, len(data), block_bytes)]
    found, seconds = [], []
    for records in read_records(blocks, ",", 1):
        at = np.arange(len(records.count))
        found += records.each(at)
        seconds += records.cells(at, 1).texts()
    assert found == expected
    assert seconds == [[*record, ""][1] for _, record in expected]


@given(st.lists(st.from_regex(r" ?[-+]?[0-9.,]{0,26}(e-?[0-9])?", fullmatch=True), min_size=1))
def test_cells_are_read_as_single_numbers_are(texts):
    np.testing.assert_allclose(cells_of(texts).numbers(), [*map(number, texts)], rtol=2e-15)


def test_numbers_of_up_to_15_digits_are_exact():
    rng = np.random.default_rng(0)
    texts = [f"{x:.{n % 13}f}" for n, x in enumerate(rng.uniform(-999, 999, 5_000))]
    assert cells_of(texts).numbers().tolist() == [*map(float, texts)]


@pytest.mark.parametrize("in_runs", [False, True])
def test_a_vocabulary_numbers_texts_as_a_dict_does(in_runs):
    rng, vocabulary, id_of = np.random.default_rng(0), Vocabulary(), {}
    for prefix in ("", "", "é" * 4, "", "x" * 253, "é" * 4, "", "x" * 253):
        drawn = rng.integers(20_000, size=5_000).repeat(3 if in_runs else 1)
        texts = [f"{prefix}{n}" for n in drawn.tolist()] + [""]
        expected = [id_of.setdefault(t, len(id_of)) for t in texts]
        assert vocabulary.ids(cells_of(texts)).tolist() == expected
    assert vocabulary.texts == [*id_of]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_long_file_with_odd_rows(tmp_path, as_if_long, encoding, line_end):
    """The first rows are the longest, so the room that they suggest is too little."""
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
    ("limit", "message"), [(10**6, "a quote is left open"), (2_000, "the row is past the limit")]
)
def test_a_quote_left_open_in_a_long_file(tmp_path, as_if_long, monkeypatch, limit, message):
    monkeypatch.setattr(limits, "CSV_RECORD_BYTES", limit)
    row = "a.jpg,200,100,car,10,20,50,40\n"
    (tmp_path / "a.csv").write_text(HEADER + row * 200 + row.replace("car", '"car') + row * 200)
    with pytest.raises(DatasetError, match=f"line 202: {message}"):
        read_boxes(tmp_path / "a.csv")
