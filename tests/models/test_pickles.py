import io
import pickle
import zipfile
from collections import OrderedDict
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorkit as ak
from anchorkit.models import looks_like_model, read_model, torch_files

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(0, 999), inner).map(OrderedDict)
    ),
)


def read(data):
    return torch_files.read_pickle(io.BytesIO(data))


def checkpoint(tmp_path, data, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(tmp_path / "m.pt", "w", compression) as archive:
        archive.writestr("m/data.pkl", data)
    return tmp_path / "m.pt"


@given(PLAIN, st.integers(2, 5))
def test_plain_data_comes_back(value, protocol):
    assert read(pickle.dumps(value, protocol)) == value


def test_an_object_is_only_written_down():
    call = read(pickle.dumps(Fraction(1, 3), 2))
    assert (type(call), call.name) == (torch_files.Call, "Fraction")


def test_a_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert read(b"\x80\x02ctrap\nrun\n)R.").name == "run"


def test_a_huge_memo_index_reserves_nothing():
    assert read(b"\x80\x02K\x07r\xff\xff\xff\x7f.") == 7


def test_a_deeply_nested_key_is_not_hashed():
    assert read(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.") == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"(" * 1000, "nested over"),
        (b"N" * 3000, "over 2,000 steps"),
        (b"\x8e" + (2**40).to_bytes(8, "little"), "cut short"),
        (b"\x82\x01.", "uses EXT1"),
        (bytes(torch_files.MAX_BYTES), "over 16 MiB"),
    ],
    ids=["nesting", "steps", "length", "extension", "size"],
)
def test_limits(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(torch_files, "MAX_STEPS", 2000)
    with pytest.raises(ak.ModelError, match=message):
        read_model(checkpoint(tmp_path, b"\x80\x02" + data))


def test_compression_that_could_unpack_without_bound(tmp_path):
    with pytest.raises(ak.ModelError, match="compressed"):
        read_model(checkpoint(tmp_path, b"\x80\x02N.", zipfile.ZIP_BZIP2))


def test_cycles_and_shared_parts_are_not_unfolded(tmp_path):
    tree, cycle = [1, 2], {}
    for _ in range(100):
        tree = [tree, tree]
    cycle["model"] = cycle
    for content in cycle, {"flavour": "v5", "classes": 1, "anchors": tree, "strides": tree}:
        with pytest.raises(ak.ModelError, match="anchors"):
            read_model(checkpoint(tmp_path, pickle.dumps(content, 2)))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pt", b"", "is empty"),
        ("a.pt", b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        ("a.pt", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.pt", pickle.dumps({}), "not one that torch wrote"),
        ("a.weights", bytes(20), "pass the .cfg"),
        ("a.RKNN", b"RKNN", "does not read this format"),
        ("a.pth.tar", None, "No such file"),
    ],
)
def test_files_that_are_no_model(tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    assert looks_like_model(tmp_path / name)
    with pytest.raises(ak.ModelError, match=f"{name}: .*{message}"):
        read_model(tmp_path / name)


def test_what_does_not_look_like_a_model(tmp_path):
    (tmp_path / "run.pt").mkdir()
    names = "run.pt", "yolov5s.yaml", "data.tar", "best.pt.txt"
    assert not any(looks_like_model(tmp_path / name) for name in names)


@pytest.mark.parametrize("read", [read_model, ak.read_head])
@pytest.mark.parametrize("value", [None, 3, b"best.pt", ["best.pt"], {"model": None}])
def test_only_a_path_is_taken(read, value):
    with pytest.raises(ak.AnchorkitError, match="expected the path of a trained model"):
        read(value)
