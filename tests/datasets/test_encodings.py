"""Short class names, in the code pages that Windows saves them in."""

import pytest
from datasets_support import save

from anchorkit.datasets import read_boxes

NAMES = {
    "cp1252": "señal Straße Größe café véhicule piéton camión Fußgänger Tür niño árbol pão maçã "
    "vélo château œuf Äpfel Öl città blåbær défaut pièce écrou ônibus forêt clé île piña höna "
    "thé blé sofá öga canapé",
    "gbk": "人 车 狗 汽车 行人 安全帽 口罩 划痕 裂纹 自行车 红绿灯 缺陷 火焰 烟雾 绝缘子 鸟巢",
    "shift_jis": "車 犬 自動車 歩行者 ヘルメット 傷 ひび割れ 信号機 欠陥 バス 標識 ねこ 不良品",
    "big5": "汽車 行人 安全帽 機車 腳踏車 紅綠燈",
    "cp1251": "человек машина кот собака пешеход каска трещина дефект огонь дым знак Лицо самолёт",
}
NAMES["utf-16"] = NAMES["utf-8"] = NAMES["utf-8-sig"] = "señal 猫 人 ねこ дым 사람 człowiek"
OBJECT = "<object><name>{}</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>{}</ymax>"


def as_csv(folder, names, encoding):
    rows = [f"{i}.jpg,640,480,{name},10,20,100,200\r\n" for i, name in enumerate(names)]
    text = "filename,width,height,class,xmin,ymin,xmax,ymax\r\n" + "".join(rows)
    return save(folder / "a.csv", text.encode(encoding))


def as_voc(folder, names, encoding):
    objects = "".join(f"{OBJECT.format(n, i + 9)}</bndbox></object>" for i, n in enumerate(names))
    return save(folder / "a.xml", f"<annotation>{objects}</annotation>".encode(encoding))


def as_yolo(folder, names, encoding):
    save(folder / "classes.txt", "\n".join(dict.fromkeys(names)).encode(encoding))
    return save(folder / "a.txt", "0 0.5 0.5 0.2 0.2\n")


@pytest.mark.parametrize("write", [as_csv, as_voc, as_yolo])
@pytest.mark.parametrize("encoding", NAMES)
def test_class_names_come_out_as_typed(tmp_path, encoding, write):
    names = NAMES[encoding].split()
    datasets = [*([name] for name in names), [names[3], "cat"] * 50, names[:3], names]
    for typed in datasets:
        assert {*read_boxes(write(tmp_path, typed, encoding)).class_names} == {*typed}


@pytest.mark.parametrize("write", [as_csv, as_voc, as_yolo])
def test_korean_is_read_from_two_names_on(tmp_path, write):
    for typed in ["사람", "자동차"], ["균열", "안전모", "개"]:
        assert {*read_boxes(write(tmp_path, typed, "cp949")).class_names} == {*typed}
