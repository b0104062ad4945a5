import pytest

import fastai_ext as fx
from fastai_ext.data.discover.labels.class_files import read_class_table

NAMES = ["sky", "café wall"]
COLOURS = {(1, 2, 3): 0, (0, 0, 0): None, (40, 50, 60): 1}


def read(tmp_path, text, name="classes.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_class_table(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "sky\r\n\r\n café wall \r\n",
        "# ours\nName\nsky\ncafé wall",
        "Class list:\nClass Name\nsky\ncafé wall",
        "My classes\nsky\ncafé wall",
        "0 sky\n1 café wall",
        "0 - sky\n1 - café wall",
        "Class,Pixel\ncafé wall,1\nsky,0",
        "name;count;train_id\ncafé wall;70;1\nsky;90;0",
        "1: café wall\n0: sky",
        "sky,0\ncafé wall,1",
        "sky,0,\ncafé wall,1.0E+00,\nTotal,1,",
        "```csv\nname\nsky\ncafé wall\n```",
        "Our classes\n\nID\tName\n0\tsky\n1\tcafé wall\n",
    ],
)
def test_names_and_ids(tmp_path, text, encoding):
    table = read(tmp_path, text, encoding=encoding)
    assert (table.names, table.ids) == (NAMES, {0: 0, 1: 1})


def test_a_phrase_above_the_background_may_be_a_title(tmp_path):
    table = read(tmp_path, "Road survey\nbackground\nsky")
    assert (table.names, table.alternative.names[0]) == (["background", "sky"], "Road survey")


@pytest.mark.parametrize(
    "text",
    [
        '["sky", "café wall"]',
        '{"café wall": 1, "sky": 0}',
        '{"0": "sky", "1": "café wall"}',
        '{"classes": ["sky", "café wall"]}',
        '[{"id": 1, "name": "café wall"}, {"id": 0, "name": "sky"}]',
    ],
)
def test_json(tmp_path, text):
    assert read(tmp_path, text, "classes.json").names == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "name,r,g,b\nsky, 1, 2, 3\nVoid,0,0,0\ncafé wall ,40,50,60",
        'sep=;\nA title;;;\nBlue;Green;Red;Class\n3;2;1;sky\n;;;\n0;0;0;void\n60;50;40;"café wall"',
        "name|colour\nsky|#010203\nVOID|#000000\ncafé wall|#28323C",
        "name,r,g,b\nsky,1,2,3\nVoid,0,0,0\ncafe\u0301 wall,40,50,60",
        "1 2 3 sky\n0 0 0 Void\n40 50 60 café wall",
        "# label:color_rgb:parts:actions\nsky:1,2,3::\nvoid:0,0,0::\ncafé wall:40,50,60::",
    ],
)
def test_colours_with_a_void_row(tmp_path, text):
    table = read(tmp_path, text)
    assert (table.names, table.colours) == (NAMES, COLOURS)


@pytest.mark.parametrize(
    "names",
    [
        ["zone 2", "zone 1", "zone 7"],
        ["background", "class I", "class II", "class III"],
        ["background", "product label", "bottle"],
        ["background", "type 1 lesion", "grade 2 tumour"],
    ],
)
def test_names_of_several_words_are_no_table(tmp_path, names):
    assert read(tmp_path, "\n".join(names)).names == names


@pytest.mark.parametrize(
    ("text", "void"), [("__ignore__\nsky\nwall", -1), ("0,sky\n1,wall\n255,unlabeled", 255)]
)
def test_a_void_row_shifts_no_id(tmp_path, text, void):
    table = read(tmp_path, text)
    assert (table.names, table.ids) == (["sky", "wall"], {0: 0, 1: 1, void: None})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no class"),
        ("name,old,new\nsky,1,0\nwall,0,1", "ids under old or new"),
        ("r,g,b\n1,2,3\n4,5,6", "no column of names"),
        ("id\n0\n1", "no column of names"),
        ("id,name\n0,sky\n0,wall", "sky and wall the same id"),
        ("name,r,g,b\nsky,1,2,3\nwall,4,x,6", "line 3 has 'x'"),
        ("name,r,g,b\nsky,1,2,300", "line 2 has the colour"),
    ],
)
def test_a_wrong_table_names_its_line(tmp_path, text, message):
    with pytest.raises(fx.DataError, match=f"classes.txt: .*{message}"):
        read(tmp_path, text)
