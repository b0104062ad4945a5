import pytest

import fastai_ext as fx
from fastai_ext.base.tables import read_rows, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_decoded_without_a_detector(tmp_path, monkeypatch, encoding):
    monkeypatch.delattr("bs4.dammit._chardet_dammit")
    (tmp_path / "a").write_bytes("crème, 5 €".encode(encoding))
    assert read_text(tmp_path / "a") == "crème, 5 €"


def test_a_byte_that_windows_lacks_spoils_no_accent(tmp_path, monkeypatch):
    monkeypatch.delattr("bs4.dammit._chardet_dammit")
    (tmp_path / "a").write_bytes(b"caf\xe9\nb\x81")
    assert read_text(tmp_path / "a").startswith("café\nb")


def test_an_empty_file_is_no_failure(tmp_path, caplog):
    (tmp_path / "a").touch()
    assert (read_rows(tmp_path / "a"), caplog.text) == ([], "")


def test_utf_16_without_its_mark_is_refused(tmp_path):
    (tmp_path / "a").write_bytes("sky".encode("utf-16-le"))
    with pytest.raises(fx.DataError, match="UTF-16 without"):
        read_text(tmp_path / "a")


def test_rows_keep_their_line_numbers(tmp_path):
    (tmp_path / "a").write_text('sep=;\n# ours\n"a;b"; 0,5\n;\nc;2\n')
    rows = [(row.number, row.cells) for row in read_rows(tmp_path / "a")]
    assert rows == [(3, ["a;b", "0,5"]), (5, ["c", "2"])]
