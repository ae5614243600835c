"""What is particular to each format, with answers worked by hand."""

import base64
import json

import numpy as np
import pytest
from datasets_support import jpeg, save
from hypothesis import given
from hypothesis import strategies as st

from anchorkit.datasets import read_boxes
from anchorkit.datasets.fields import Fields
from anchorkit.datasets.parsing import number
from anchorkit.errors import DatasetError

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROW = "a.jpg,200,100,car,10,20,50,40\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        text = content if isinstance(content, str) else json.dumps(content)
        return read_boxes(save(tmp_path / name, text), **options)

    return read


def assert_boxes(boxes, cxcywh, problems=()):
    np.testing.assert_allclose(boxes.cxcywh, cxcywh, atol=1e-3)
    assert [(problem.code, problem.line) for problem in boxes.problems] == [*problems]


@given(
    st.lists(st.from_regex(r"[-+]?[0-9.]{1,30}(e-?[0-9])?|[-.a]{1,3}", fullmatch=True), min_size=1)
)
def test_fields_read_numbers_as_python_does(words):
    found = Fields([" ".join(words).encode()]).numbers(np.arange(len(words)))
    np.testing.assert_allclose(found, [number(word) for word in words], rtol=2e-15)


@pytest.mark.parametrize(
    "text", ["1234.5", "1234,5", "1,234.5", "1.234,5", "1\u00a0234,5", " 1234.5 "]
)
def test_number(text):
    assert number(text) == 1234.5


@pytest.mark.parametrize(
    "text",
    [
        f"Export, March\n\n{HEADER.upper()}{ROW},,,\nTotal,200,100,,10,20,50,40\n",
        f"sep=;\n{HEADER}{ROW}".replace(",", ";").replace(";10;", ";10,0;"),
        (HEADER + ROW).replace(",", "\t"),
        (HEADER + ROW).replace(",", " , "),
        HEADER + ROW + HEADER,
        'Y Max (px),"X Max (px)",Image,y_min,x_min\n40,50,a.jpg,20,10\n',
        "image,left,top,width,height\na.jpg,10,20,40,20\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncar,10,20,40,20,a.jpg\n",
        "file,x_center,y_center,w,h,width,height\na.jpg,0.15,0.3,0.2,0.2,200,100\n",
        "file,x,y,w,h\na.jpg,10,20,40,20\n",
        HEADER + "a.jpg,200.000,100.000,car,10.000,20.000,50.000,40.000\n",
        "image,x0,y0,x1,y1\na.jpg,10,20,50,40\n",
        "Filename;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2\na.jpg;10;20;50;40\n",
        "image,xmin,ymin,xmax,ymax,width,height\na.jpg,10,20,50,40,40,20\n",
        HEADER + "a.jpg,200,100,car,10.000,20.000,50.000,40.000\n",
        "a.jpg;10,0;20,0;50,0;40,0;car\n",
        "ImageID,XMin,XMax,YMin,YMax,IsGroupOf\na,.05,.25,.2,.4,0\na,0,1,0,1,1\n",
    ],
)
def test_csv_layouts(read, text):
    assert_boxes(read("a.csv", text, image_size="200x100"), [[30, 30, 40, 20]])


def test_csv_rows_with_cells_out_of_place(read):
    text = (
        HEADER + ROW.replace("car", '"old\ncar"') + ROW + ROW.replace(",10,", ",10,5,") + "b.jpg,9"
    )
    assert_boxes(read("a.csv", text), [[30, 30, 40, 20]] * 2, [("bad_row", 5), ("bad_row", 6)])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", HEADER + ROW.replace("200", '"1,280"'), "line 2.*'1,280' may separate thousands"),
        ("a.csv", HEADER + ROW.replace("car", '"car') + ROW * 3, "line 2: a quote is left open"),
        ("a.csv", HEADER + 'a.jpg,2000,99,car,0.5,0.5,"1,200",50', "'1,200' may separate"),
        ("a.csv", "a.jpg,50,50,9,9,car\nb.jpg,60,60,8,8,car\n", "may be widths and heights"),
        ("a.csv", "xmin,ymin,xmax,ymax\n1,1,5,5\n", "no column names the image"),
        ("a.csv", "filename,region_shape_attributes\na.jpg,{}\n", "export JSON from VIA"),
        ("a.txt", "a.jpg 50,50,9,9,0 60,60,8,8,0\n", "may be widths and heights"),
        ("a.txt", "a.jpg 0.1,0.1,0.5,0.5,0\n", "like a fraction of the image"),
        ("a.txt", "0 0.5 0.5 0.2 0.2 -0.7\n", "expected a class number, then cx cy w h"),
        ("a.txt", "0 0.5 0.5 0.4 0.4 0.4 0.4 0.6 0.6\n", "polygon, or a box and its keypoints"),
        ("a.txt", "0 .5 .5 .2 .2 .45 .45 .9 .55 .55 .8\n", "polygon, or a box and its keypoints"),
        ("a.json", '{"images": [{"id": 1}, {"id": 1, "file_name": "b"}]}', "share the id 1"),
        ("a.json", '{"images": [{"id": 1}], "annotations": [{"caption": "a"}]}', "no boxes"),
    ],
)
def test_what_is_ambiguous_is_refused(read, name, text, message):
    with pytest.raises(DatasetError, match=message):
        read(name, text)


def test_the_format_settles_polygon_or_pose(read):
    line = "0 0.5 0.5 0.4 0.4 0.4 0.4 0.6 0.6\n"
    assert_boxes(read("a.txt", line, format="yolo-pose", image_size=100), [[50, 50, 40, 40]])
    assert_boxes(read("a.txt", line, format="yolo-seg", image_size=100), [[50, 50, 20, 20]])


def test_yolo_oriented_boxes_among_plain_ones(read):
    text = "# checked\n0 .5 .1 .9 .5 .5 .9 .1 .5 0.93\n0 .5 .5 .2 .2 # car\n0.5 .5 .2 .2\n"
    expected = [[50, 50, 80, 80], [50, 50, 20, 20]]
    assert_boxes(read("a.txt", text, image_size=100), expected, [("bad_row", 4)])


@pytest.mark.parametrize(
    "text",
    [
        "cat 0.5 0.5 0.2 0.4\ndog 0.3 0.3 0.2 0.2",
        "class x_center y_center width height\n0 .5 .5 .2 .4\n0 .3 .3 .2 .2",
        "0 .5 .5 .2 .4 0.9 1\n0 .3 .3 .2 .2 0.8 2",
        "0 .5 .5 .2 .4\n\ufeff0 .3 .3 .2 .2",
        "0 .5 .5 .2 .4\n0 .3 .3 .2 .2".replace(" ", "\u00a0"),
        "0, 0.5, 0.5, 0.2, 0.4\n0 0,3 0,3 0,2 0,2",
        "a.jpg 40, 30, 60, 70, 0 20, 20, 40, 40, 0",
    ],
)
def test_text_dialects(read, text):
    assert_boxes(read("a.txt", text, image_size=100), [[50, 50, 20, 40], [30, 30, 20, 20]])


def test_keras_list_that_starts_with_a_bad_box(read):
    assert_boxes(read("a.txt", "a.jpg 5,5,25 2,2,4,4,0"), [[3, 3, 2, 2]], [("bad_row", 1)])


@pytest.mark.parametrize(
    ("line", "cxcywh"),
    [
        ("0 0 0 1 0 1 1 0 1", [50, 50, 100, 100]),
        ("0 .1 .1 .5 .1 .9 1 0 .5", [45, 55, 90, 90]),
        ("0 .1 .1 .5 .1 .5 .5 1 .5 .2 1", [55, 55, 90, 90]),
        ("0 .2 .2 .6 .2 .4 1", [40, 60, 40, 80]),
        ("0 .5 .5 .2 .2 .45 .5 1 0 0 0", [50, 50, 20, 20]),
    ],
)
def test_a_polygon_on_the_edge_is_told_from_visibility_flags(read, line, cxcywh):
    assert_boxes(read("a.txt", line, image_size=100), [cxcywh])


def test_csv_boxes_that_fill_their_images_keep_the_sizes(read):
    boxes = read("a.csv", HEADER + "a.jpg,200,100,car,0,0,200,100\n")
    assert boxes.image_wh.tolist() == [[200, 100]]


def test_coco_results_and_the_rotation_that_cvat_adds(read):
    found = [{"image_id": 7, "category_id": 1, "bbox": [30, 40, 40, 20], "score": 0.9}]
    assert_boxes(read("a.json", found), [[50, 50, 40, 20]])
    turned = [found[0] | {"attributes": {"rotation": 90.0}}]
    assert_boxes(read("b.json", {"annotations": turned}), [[50, 50, 20, 40]])


def test_voc_dialects(read):
    turned = "<robndbox><cx>50</cx><cy>50</cy><w>40</w><h>20</h><angle>1.5707963</angle></robndbox>"
    polygon = "<polygon><x1>1</x1><y1>2</y1><x2>9</x2><y2>2</y2><x3>5</x3><y3>8</y3></polygon>"
    text = f'<Annotation xmlns="a"><Object>{turned}</Object><Object>{polygon}</Object></Annotation>'
    assert_boxes(read("a.xml", text), [[50, 50, 20, 40], [5, 5, 8, 6]])


def test_coco_without_bbox_or_listed_category(read):
    annotations = [
        {"image_id": "1", "category_id": 9, "segmentation": [[1, 2, 9, 2, 5, 8]]},
        {"image_id": 1.0, "category_id": 9, "bbox": ["1", "1", "4", "2"]},
        {"image_id": 1, "id": "x7", "bbox": [1, 1, 4]},
        {"image_id": 1, "bbox": [1, 1, 4, 4], "iscrowd": True},
    ]
    boxes = read("a.json", {"annotations": annotations, "images": [{"id": 1}]})
    assert_boxes(boxes, [[5, 5, 8, 6], [3, 2, 4, 2]], [("not_a_number", None)])
    assert boxes.problems[0].message.startswith("annotation x7:")
    assert boxes.class_names[boxes.class_id[0]] == "9"


def test_cvat_shapes(read):
    shapes = """
        <box label="a" xtl="30" ytl="40" xbr="70" ybr="60" rotation="90"/>
        <tag label="a"/><polyline label="a" points="1,1;9,9"/>
        <ellipse label="a" cx="50" cy="50" rx="20" ry="10" rotation="45"/>
        <mask label="a" left="10" top="20" width="4" height="6"/>"""
    boxes = read("a.xml", f'<annotations><image name="a">{shapes}</image></annotations>')
    assert_boxes(boxes, [[50, 50, 20, 40], [50, 50, 1000**0.5, 1000**0.5], [12, 23, 4, 6]])


def test_labelme_shapes_and_embedded_size(read):
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "a", "shape_type": "line", "points": [[1, 1], [9, 9]]},
        {"label": "__ignore__", "points": [[1, 1], [9, 9], [1, 9]]},
    ]
    boxes = read(
        "a.json", {"shapes": shapes, "imageData": base64.b64encode(jpeg((80, 60))).decode()}
    )
    assert_boxes(boxes, [[50, 50, 10, 10]])
    assert (boxes.image_wh.tolist(), boxes.class_names) == ([[80, 60]], ("a",))


def test_label_studio_shapes(read):
    size = {"original_width": 200, "original_height": 100}
    turned = {"x": 50, "y": 20, "width": 20, "height": 10, "rotation": 90}
    values = [turned, turned | {"labels": ["car"]}, {"x": 50, "y": 50, "radiusX": 10, "radiusY": 5}]
    values += [{"points": [[10, 10], [20, 10], [10, 30]]}, {"x": 5, "y": 5, "width": 0.3}]
    result = [{"id": i, **size, "value": value} for i, value in zip("aabcd", values, strict=True)]
    annotations = [{"result": result}, {"result": result, "was_cancelled": True}]
    boxes = read("a.json", [{"data": {"image": "a.jpg"}, "annotations": annotations}])
    assert_boxes(boxes, [[95, 40, 10, 40], [100, 50, 40, 10], [30, 20, 20, 20]])
    assert boxes.class_names[boxes.class_id[0]] == "car"
    assert_boxes(
        read("min.json", [{"image": "a.jpg", "label": [turned | size]}]), [[95, 40, 10, 40]]
    )


def test_via_project(read):
    shapes = [{"name": "circle", "cx": 9, "cy": 9, "r": 4}, {"name": "point", "cx": 1, "cy": 1}]
    shapes += [{"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 5, "theta": np.pi / 2}]
    regions = [
        {"shape_attributes": s, "region_attributes": {"Type": {"van": True}}} for s in shapes
    ]
    files = {"a": {"filename": "a.jpg", "regions": regions}}
    boxes = read("a.json", {"_via_settings": {}, "_via_img_metadata": files})
    assert_boxes(boxes, [[9, 9, 8, 8], [50, 50, 10, 40]])
    assert boxes.class_names == ("van",)


def test_widerface_invalid_faces_and_a_short_block(read):
    text = "a b.jpg\n3\n1 1 4 2 0 0 0 0 0 0\n1 1 9 9 0 0 0 1 0 0\nc.jpg\n1\n0 0 2 2 0 0 0 0 0 0\n"
    boxes = read("a.txt", text)
    assert_boxes(boxes, [[3, 2, 4, 2], [1, 1, 2, 2]], [("bad_row", 1)])
    assert boxes.image_names == ("a b.jpg", "c.jpg")


def voc(body, name="a.jpg"):
    size = "<size><width>200</width><height>100</height></size>"
    return f"<annotation><filename>{name}</filename>{size}{body}</annotation>"


BNDBOX = "<bndbox><xmin>{}</xmin><ymin>40</ymin><xmax>{}</xmax><ymax>60</ymax></bndbox>"
CAR = f"<object><name>car</name>{BNDBOX.format(10, 50)}</object>"


def test_voc_objects_in_a_wrapper_and_a_bare_ampersand(read):
    boxes = read("a.xml", voc(f"<objects>{CAR}</objects>", "R&D &amp; co.jpg"))
    assert_boxes(boxes, [[30, 50, 40, 20]])
    assert boxes.image_names == ("R&D & co.jpg",)


def test_each_box_of_one_voc_object_counts(read):
    three = "".join(BNDBOX.format(x, x + 10) for x in (60, 80, 100))
    boxes = read("a.xml", voc(f"<object><name>dog</name>{three}</object>{CAR}"))
    assert_boxes(boxes, [*([x, 50, 10, 20] for x in (65, 85, 105)), [30, 50, 40, 20]])
    assert boxes.class_id.tolist() == [1, 1, 1, 0]


def test_cvats_rotation_in_a_voc_export(read):
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    boxes = read("a.xml", voc(CAR.replace("</object>", f"{turn}</object>")))
    assert_boxes(boxes, [[30, 50, 20, 40]])


SPLIT_FILES = {
    "boxes.csv": f"split,{HEADER}Train,{ROW}Validation,b.jpg,200,100,car,0,0,8,8\n",
    "annotations.xml": "<annotations>"
    '<image name="a.jpg" subset="Train" width="200" height="100">'
    '<box label="car" xtl="10" ytl="20" xbr="50" ybr="40"/></image>'
    '<image name="b.jpg" subset="Validation" width="200" height="100">'
    '<box label="car" xtl="0" ytl="0" xbr="8" ybr="8"/></image></annotations>',
}


@pytest.mark.parametrize("name", SPLIT_FILES)
@pytest.mark.parametrize("by_folder", [False, True])
def test_splits_named_inside_one_file(tmp_path_factory, name, by_folder):
    file = save(tmp_path_factory.mktemp("export") / name, SPLIT_FILES[name])
    path = file.parent if by_folder else file
    assert read_boxes(path).wh.tolist() == [[40, 20]]
    assert "left out: validation" in read_boxes(path).assumptions[0]
    assert read_boxes(path, split="val").wh.tolist() == [[8, 8]]
    assert len(read_boxes(path, split="all")) == 2
    with pytest.raises(DatasetError, match="it has train, validation"):
        read_boxes(path, split="test")


def test_a_file_without_splits_has_none_to_choose(tmp_path_factory):
    with pytest.raises(DatasetError, match="names no splits"):
        read_boxes(save(tmp_path_factory.mktemp("export") / "a.csv", HEADER + ROW), split="val")
