"""Input past a limit is refused with its cause, and reading leaves the dataset as it was."""

import gzip
import io
import os
import tarfile
import threading
import zipfile

import pytest
from datasets_support import random_images, save, write_dataset

from anchorkit import files
from anchorkit.datasets import read_boxes
from anchorkit.errors import DatasetError
from anchorkit.files import MAX_DEPTH

BOX = "0 0.5 0.5 0.2 0.2\n"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def refused(path, message, **options):
    with pytest.raises(DatasetError, match=message):
        read_boxes(path, **options)


@pytest.mark.parametrize("root", ["annotation", "annotations"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities(tmp_path, root, encoding):
    levels = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(12))
    text = f'<!DOCTYPE {root} [<!ENTITY e0 "x">{levels}]><{root}>&e12;</{root}>'
    refused(save(tmp_path / "a.xml", text.encode(encoding)), "entities")


def test_a_doctype_is_not_followed(tmp_path):
    dtd = save(tmp_path / "other" / "voc.dtd", "this would not parse <")
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>5</ymax></bndbox>"
    text = f'<!DOCTYPE annotation SYSTEM "{dtd}"><annotation><object>{box}</object></annotation>'
    assert read_boxes(save(tmp_path / "a.xml", text)).wh.tolist() == [[8, 4]]


def test_yaml_aliases(tmp_path):
    levels = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(12))
    refused(save(tmp_path / "data.yaml", f"a0: &a0 [x]\n{levels}train: *a12"), "aliases")


def test_yaml_runs_no_code(tmp_path):
    save(tmp_path / "labels" / "a.txt", BOX)
    made = tmp_path / "made"
    text = f"train: labels\ndownload: !!python/object/apply:os.mkdir ['{made}']"
    assert len(read_boxes(save(tmp_path / "data.yaml", text))) == 1
    assert not made.exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "train: " + "[" * 200 + "]" * 200, "nests past the limit"),
        ("a.json", '{"images": [], "info": ' + "[" * 500_000, "nests past the limit"),
        ("a.xml", "<annotation>" + "<a>" * 50_000, "depth"),
    ],
    ids=["yaml", "json", "xml"],
)
def test_nesting(tmp_path, name, text, message):
    refused(save(tmp_path / name, text), message)


def test_nested_folders(tmp_path):
    save(tmp_path.joinpath(*"d" * (MAX_DEPTH + 1), "a.txt"), BOX)
    refused(tmp_path, "nest past the limit")


@pytest.mark.parametrize(
    ("name", "start", "limit"),
    [
        ("a.txt", BOX * 200, "reading.LABEL_BYTES"),
        ("a.json", '{"images": [' + " " * 3_000, "reading.DOCUMENT_BYTES"),
        ("data.yaml", "train: x", "sources.DESCRIPTION_BYTES"),
    ],
    ids=["label", "document", "settings"],
)
def test_file_size(tmp_path, monkeypatch, name, start, limit):
    monkeypatch.setattr(f"anchorkit.datasets.{limit}", files.MIB)
    os.truncate(save(tmp_path / name, start), files.MIB + 1)
    refused(tmp_path / name, f"{name}: its size.*past the limit of 1 MiB")


def test_zip_expansion(tmp_path, monkeypatch):
    monkeypatch.setattr("anchorkit.datasets.archives.ARCHIVE_FREE_BYTES", files.MIB)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", b" " * 4 * files.MIB)
    refused(tmp_path / "a.zip", "a.zip: it unpacks past the limit")


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_tar_header_that_claims_gigabytes(tmp_path, kind):
    entry = tarfile.TarInfo("a.txt")
    entry.size, entry.type = 2**32, kind
    refused(save(tmp_path / "a.tgz", gzip.compress(entry.tobuf())), "unpacks past the limit")


def test_an_archive_is_read_in_place_whatever_its_names(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("../up.txt", "/top.txt"):
            entry = tarfile.TarInfo(name)
            entry.size = len(BOX)
            archive.addfile(entry, io.BytesIO(BOX.encode()))
    assert read_boxes(tmp_path / "a.tar").image_names == ("top", "up")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


@posix_only
def test_links_are_followed_once_and_loops_refused(tmp_path):
    save(tmp_path / "store" / "a.txt", BOX)
    (tmp_path / "set").mkdir()
    for name in ("labels", "again"):
        (tmp_path / "set" / name).symlink_to(tmp_path / "store")
    assert len(read_boxes(tmp_path / "set")) == 1
    (tmp_path / "store" / "back").symlink_to(tmp_path / "set")
    refused(tmp_path / "set", "back: this symbolic link.*loop")


@posix_only
def test_pipes_are_never_opened_and_dead_links_are_reported(tmp_path):
    save(tmp_path / "a.txt", BOX)
    os.mkfifo(tmp_path / "pipe.txt")
    (tmp_path / "dead.txt").symlink_to(tmp_path / "dead.txt")
    assert [problem.code for problem in read_boxes(tmp_path).problems] == ["unreadable_file"]
    refused(tmp_path / "pipe.txt", "not a pipe")


def test_an_interrupt_leaves_no_thread_and_reading_writes_nothing(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    write_dataset("voc", tmp_path, random_images(0, 600))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        read_boxes(tmp_path, progress=interrupt)
    assert threading.active_count() == threads
    assert len(read_boxes(tmp_path).wh) > 600
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
