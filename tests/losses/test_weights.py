import numpy as np
import pytest

import fastai_ext as fx


def test_class_weights_follow_the_frequency_and_average_one():
    weights = fx.class_weights([900, 100, 0], power=-0.5)
    np.testing.assert_allclose(weights, np.array([1, 3, 3]) / 1.2, rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n2\n",
        "0,5\n2,0\n",
        "[0.5, 2]",
        "\ufeffname;weight\r\nmain road;2\r\nsky;0,5\r\n",
        "sky 5e-1\nmain road 2",
        "Weights\n\nclass,weight\nsky,0.5\nmain road,2\n",
    ],
)
def test_class_weights_are_read_in_any_usual_form(tmp_path, text):
    (tmp_path / "w.csv").write_text(text)
    assert fx.read_class_weights(tmp_path / "w.csv", ["sky", "main road"]).tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [("sky,1\n", "no weight for road"), ("1\n", "must give 2"), ("1\n-1", "0 or more")],
)
def test_wrong_weight_files_are_refused(tmp_path, text, message):
    (tmp_path / "w.csv").write_text(text)
    with pytest.raises(fx.InputError, match=message):
        fx.read_class_weights(tmp_path / "w.csv", ["sky", "road"])


@pytest.mark.parametrize(
    "text",
    ["SKY,0.5\nRoad,2", "id;name;pixels;Weight\n1;road;70;2\n0;sky;90;0,5", '"0,5"\n"2"'],
)
def test_letter_case_other_columns_and_quotes_change_no_weight(tmp_path, text):
    (tmp_path / "w.csv").write_text(text)
    assert fx.read_class_weights(tmp_path / "w.csv", ["sky", "road"]).tolist() == [0.5, 2]


def test_a_header_is_no_class_in_another_letter_case(tmp_path):
    (tmp_path / "w.csv").write_text("Label,Value\nlabel,2\ncap,3")
    assert fx.read_class_weights(tmp_path / "w.csv", ["label", "cap"]).tolist() == [2, 3]
