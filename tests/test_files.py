import csv
import errno
import json
import os
import pickle
import resource

import pytest

from fastai_ext.base.files import (
    Signature,
    atomic_write,
    claim,
    remove_leftovers,
    write_csv,
    write_text,
)
from fastai_ext.errors import FastaiExtError, InputError


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(TypeError), atomic_write(path) as file:
        file.writelines([b"new", None])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_csv_cells_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", "@x", "a,b", -0.1]])
    assert (tmp_path / "a.csv").read_text() == "'=1+1,'@x,\"a,b\",-0.1\n"


def test_control_characters_and_stray_bytes_are_spelt_out_in_a_csv(tmp_path):
    cells = ["\x1b[1mx\0", os.fsdecode(b"caf\xe9"), "\t-1", "a\nb", "\ud800", "é\u200d木"]
    write_csv(tmp_path / "a.csv", [cells])
    with open(tmp_path / "a.csv", encoding="utf-8", newline="") as file:
        [row] = csv.reader(file)
    assert row == [r"\x1b[1mx\x00", r"caf\xe9", "'\t-1", "a\nb", r"\ud800", "é\u200d木"]


def test_json_with_a_stray_byte_reads_back_the_same(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write_text(tmp_path / "a.json", json.dumps(name, ensure_ascii=False))
    assert json.loads((tmp_path / "a.json").read_bytes()) == name


def test_a_write_that_finds_no_room_names_its_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(FastaiExtError, match=r"big\.txt .*Make room") as caught:
            write_text(tmp_path / "big.txt", "x" * 200)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, os.listdir(tmp_path)) == (errno.EFBIG, [])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_another_failure_keeps_its_type_and_names_no_temporary(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        write_text(tmp_path / "a", "x")
    assert "partial" not in str(caught.value)


@pytest.mark.parametrize("name", ["a[1].png", "n" * 255])
def test_only_a_files_own_leftovers_are_removed(tmp_path, name):
    with atomic_write(tmp_path / name):
        [partial] = os.listdir(tmp_path)
    others = {name, ".a[1].png.mine.partial", ".a[1].png.b.png.7.partial"}
    for own in (partial, *others):
        (tmp_path / own).touch()
    remove_leftovers(tmp_path / name, shared=True)
    assert (tmp_path / partial).exists()
    remove_leftovers(tmp_path / name)
    assert set(os.listdir(tmp_path)) == others


def test_only_a_new_or_empty_file_or_one_of_ours_is_claimed(tmp_path):
    ours = Signature(b"ours", lambda path: "was edited" if b"!" in path.read_bytes() else None)
    for name, text in {
        "empty": "",
        "a": "ours",
        "b": "mine",
        "c": "ours!",
        ".a.1.partial": "",
    }.items():
        (tmp_path / name).write_text(text)
    claim({tmp_path / name: ours for name in ("new/file", "empty", "a")})
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c", "empty"]
    for name, finding in {"b": "isn't", "c": "edited", "": "a folder", "a/b/c": "a is no"}.items():
        with pytest.raises(InputError, match=finding):
            claim({tmp_path / name: ours})
