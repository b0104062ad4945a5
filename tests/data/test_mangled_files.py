"""However a class table or a list of pairs is mangled, only our own errors result."""

import random
import warnings

import pytest
from PIL import Image

import fastai_ext as fx

ROUNDS = 40  # for each sample
SAMPLES = [
    ("classes.txt", "Classes:\nsky\nroad\ntree\n"),
    ("classes.txt", "0 - sky\n1 - road\n2 - tree\n255 - void\n"),
    (
        "classes.txt",
        "id,name,role,shown as\n0,sky,class,#0000ff\n1,a,class,#ff0000\n9,,unlabelled",
    ),
    ("labelmap.txt", "# label:color_rgb\nsky:0,0,0::\nroad:1,1,1::\n"),
    ("class_dict.csv", "name,r,g,b\nsky,0,0,0\nroad,1,1,1\n"),
    ("classes.csv", 'id;name;colour\n0;sky;"(0, 0, 255)"\n1;road;#808080\n'),
    ("classes.json", '{"classes": [{"id": 0, "name": "sky"}, {"id": 1, "name": "road"}]}'),
    ("id2label.json", '{"0": "sky", "1": "road"}'),
    ("pairs.csv", "image,mask,split\nimages/a.png,masks/a.png,train\nimages/b.png,masks/b.png,val"),
    ("train.txt", 'images/a.png masks/a.png\n"images/b.png" masks\\b.png\n'),
]
PIECES = [
    *(b"\0", b"\xff", b"\xff\xfe", b"\x1a", b"\x0c", b"\n", b"\r", b"\t", b" ", b'"', b",", b";"),
    *(b":", b"#", b"-", b"-1", b".", b"../", b"/", b"[]", b"{}", b"null", b"1e999", b"void"),
    *(b"9" * 30, b"9" * 5000, b"[" * 5000, b"n" * 300, b"x" * 140_000, b"\\ud800", "²٣".encode()),
]


def mangled(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(content))
        stop = start + rng.choice([0, 0, 1, 2, 5, 12, len(content)])
        piece = rng.choice([b"", 2 * content[start:stop], rng.choice(PIECES), rng.choice(PIECES)])
        content = content[:start] + piece + content[stop:]
    return content


@pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
def test_a_mangled_file_is_read_or_refused(tmp_path, name, text):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        for label, stem in enumerate("ab"):
            Image.new("L", (4, 4), label).save(tmp_path / kind / f"{stem}.png")
    rng, refused = random.Random(text), 0
    for _ in range(ROUNDS):
        (tmp_path / name).write_bytes(mangled(text.encode(), rng))
        try:
            with warnings.catch_warnings(action="ignore"):
                dataset = fx.open_dataset(tmp_path)
            for split in dataset:
                list(dataset[split])
            assert len(dataset.palette) == len(dataset.classes)
        except fx.FastaiExtError:
            refused += 1
    assert 0 < refused < ROUNDS
