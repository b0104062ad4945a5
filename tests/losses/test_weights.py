import pytest

import fastai_ext as fx


@pytest.mark.parametrize(
    "text",
    ["SKY,0.5\nRoad,2", "id;name;pixels;Weight\n1;road;70;2\n0;sky;90;0,5", '"0,5"\n"2"'],
)
def test_letter_case_other_columns_and_quotes_change_no_weight(tmp_path, text):
    (tmp_path / "w.csv").write_text(text)
    assert fx.read_class_weights(tmp_path / "w.csv", ["sky", "road"]).tolist() == [0.5, 2]
