import pytest

from fastai_ext.files import atomic_write, write_csv


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(TypeError), atomic_write(path) as file:
        file.writelines([b"new", None])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_csv_cells_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", "@x", "a,b", -0.1]])
    assert (tmp_path / "a.csv").read_text() == "'=1+1,'@x,\"a,b\",-0.1\n"
