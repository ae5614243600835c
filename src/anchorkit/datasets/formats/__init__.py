"""The table of formats. A format's module is imported only when a file of it is read."""

from __future__ import annotations

import re
from typing import NamedTuple


class LabelFormat(NamedTuple):
    """How the files of one format are recognised and parsed."""

    name: str
    parser: str
    """`module.function` in this package: it takes a `LabelBatch` and returns `Rows`."""
    suffixes: str
    per_image: bool
    """Whether each file labels one image, rather than many."""
    place: str
    """What `Rows.place` counts in a file."""
    signature: str | None
    """A pattern in the start of such a file. Without one, the user must name the format."""
    path_signature: str = ""
    is_streamed: bool = False
    """Whether the parser reads the file itself, a part at a time."""
    may_name_splits: bool = False
    """Whether one file can hold several splits, and say which image is in which."""

    @property
    def is_yolo(self) -> bool:
        return self.name.startswith("yolo")

    def recognises(self, path: str, head: str) -> bool:
        return (
            self.signature is not None
            and re.search(self.path_signature, path) is not None
            and re.search(self.signature, head, re.IGNORECASE | re.MULTILINE) is not None
        )


_N = r"(?:[-+]?[\d.][\d.e+-]*|nan)"
_GAP = r"[ \t,;\xa0]+"
_WORD = r"""(?!nan\b|inf\b|\d+e[-+]\d)(?:\d+[ \t]?|["'])?[^\W\d]"""
"""The start of a class name, which may be "7up" or "3 wheeler"."""
_NAME = rf"{_WORD}[^\s,;]*(?:[ \t]+(?:\d+|\d*[^\s,;\d.][^\s,;]*)){{0,7}}"
_PX = r"-?(?:[1-9]\d*(?:\.\d*)?|0+(?:\.0*)?|0\d+)"
"""A number of pixels that is not a fraction of the image."""
_WHOLE = r"-?\d+(?:\.0*)?"
_VOC = r"<annotation[\s>/]"
_CVAT = r"<annotations[\s>]"
# Not by "categories", which Label Studio also writes beside its YOLO labels.
_COCO = r'\A\s*\{[\s\S]*?"(?:images"\s*:\s*\[(?!\s*")|(?:category_id|supercategory|synset)"\s*:)'
_LABELME = r'"(?:shapes|imagePath|imageData)"\s*:'
_STUDIO = (
    r'"(?:original_width|rectanglelabels|completed_by|was_cancelled|from_name|annotation_id)"\s*:'
)
_CREATEML = r'\A\s*\[(?=[\s\S]*"annotations?"\s*:)[\s\S]*"(?:coordinates|image\w*)"\s*:'
_VIA = r'"(?:_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:'
# A header with a column for x and one for y, or a row with an image and four numbers. A training
# log may have a column such as x/lr0.
_CSV = (
    r"^(?=.*(?:(?<![a-z])(?:y(?![a-z])|ymin|ytl|yc|cy|top)|miny|cent(?:er|re)y)).*?"
    r"\b(?:bbox_)?(?:x[ _]?(?:min|1|tl|c|cent(?:er|re))?|cx|left|cent(?:er|re)_x)\b(?!/)"
    r"[^\n]{0,20}[,;\t|]"
    r'|\.[a-z]{3,4}"? ?[,;\t|] ?(?:"?-?\d[\d.e+-]*"? ?[,;\t|] ?){4}'
)
_KERAS = rf"\.[a-z]{{3,4}}\"?[ \t]+(?:\S{{1,40}}[ \t]+)?(?:{_N}, ?){{4}}"
_WIDER = r"\.(?:jpe?g|png)[ \t]*\n\s*\d+[ \t]*\n\s*-?[\d.]+[ \t]"
_KITTI = rf"^[ \t]*{_NAME}(?:{_GAP}{_N}){{14}}"
_DOTA = rf"^imagesource:|^[ \t]*(?:{_N}{_GAP}){{8}}{_WORD}"
_VISDRONE = (
    rf"^[ \t]*(?:{_N}{_GAP}){{2}}(?:{_PX}{_GAP}){{2}}[01](?:\.\d*)?(?:{_GAP}{_WHOLE}){{3}}[ \t,;]*$"
)
_DEEPPCB = rf"^[ \t]*(?:{_PX}{_GAP}){{4}}[1-6](?:\.0*)?[ \t]*$"
_YOLO = (
    rf"^[ \t]*(?:{_N}(?:{_GAP}{_N}){{4}}"
    rf"|(?:[\w-]+|{_NAME})(?:[ \t]+[01]?\.\d+){{4}}[ \t]*$)"
)

# A file has the first format that recognises it. Of two copies of the same labels, the one whose
# format stands first is kept, so formats that state image sizes and class names come first.
TABLE = (
    LabelFormat("voc", "voc.parse", ".xml", True, "object", _VOC),
    LabelFormat("cvat", "cvat.parse", ".xml", False, "shape", _CVAT, may_name_splits=True),
    LabelFormat("coco", "coco.parse", ".json", False, "annotation", _COCO),
    LabelFormat("labelme", "tools.parse_labelme", ".json", True, "shape", _LABELME),
    LabelFormat("labelstudio", "tools.parse_labelstudio", ".json", False, "task", _STUDIO),
    LabelFormat("via", "tools.parse_via", ".json", False, "region", _VIA),
    LabelFormat("createml", "tools.parse_createml", ".json", False, "annotation", _CREATEML),
    LabelFormat("widerface", "text.parse_widerface", ".txt", False, "line", _WIDER),
    LabelFormat("keras", "text.parse_keras", ".txt", False, "line", _KERAS),
    LabelFormat("kitti", "text.parse_kitti", ".txt", True, "line", _KITTI),
    LabelFormat("dota", "text.parse_dota", ".txt", True, "line", _DOTA),
    LabelFormat("visdrone", "text.parse_visdrone", ".txt", True, "line", _VISDRONE),
    LabelFormat("deeppcb", "text.parse_deeppcb", ".txt", True, "line", _DEEPPCB, r"_not/[^/]*$"),
    LabelFormat("yolo", "yolo.parse", ".txt", True, "line", _YOLO),
    LabelFormat("yolo-seg", "yolo.parse_outlines", ".txt", True, "line", None),
    LabelFormat("yolo-pose", "yolo.parse_poses", ".txt", True, "line", None),
    LabelFormat(
        "csv",
        "tables.parse",
        ".csv .tsv .txt",
        False,
        "line",
        _CSV,
        is_streamed=True,
        may_name_splits=True,
    ),
)
BY_NAME = {format.name: format for format in TABLE}
FORMATS = tuple(BY_NAME)
SUFFIXES = (".xml", ".json", ".csv", ".tsv", ".txt")
