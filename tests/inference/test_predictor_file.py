import json
import math
import operator
import random
from dataclasses import replace
from functools import reduce

import pytest
import safetensors.torch
import torch
from torch import nn

import fastai_ext as fx
from fastai_ext.inference.header import encode_header
from fastai_ext.inference.predictor_file import encode_predictor, read_header, read_weights
from tests.processes import FIXTURES


def test_a_file_of_the_first_release_is_written_again_with_all_that_it_held(tmp_path):
    path = FIXTURES / "release_1" / "predictor.safetensors"
    header, tensors = read_header(path), read_weights(path)
    assert (header.spec.architecture, header.spec.options["width"]) == ("upernet", 8)
    (again := tmp_path / "again").write_bytes(encode_predictor(header, tensors))
    assert read_header(again) == header
    torch.testing.assert_close(read_weights(again), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["threshold.safetensors", "threshold.onnx"])
def test_an_earlier_format_gives_a_card_and_a_spec(name):
    header = read_header(FIXTURES / "release_2" / name)
    card = header.card
    assert (card.classes, card.ignore_index) == (["road", "crack"], 255)
    assert (card.decision.threshold, header.spec.n_classes) == (pytest.approx(0.4477, 1e-3), 2)


def test_the_whole_card_is_saved(tmp_path):
    steps = fx.Preprocessing(size=20, window=8, levels=[(0, 0.5)] * 3)
    predictor = fx.Predictor(nn.Conv2d(3, 2, 1), [0, 1], preprocessing=steps, threshold=0.25)
    predictor.threshold_tuned_on = "val"
    predictor.card = replace(predictor.card, ignore_index=7, label_options={"settings": {}})
    assert read_header(predictor.save(tmp_path / "a")).card == predictor.card


def test_a_header_cannot_name_code_to_build(tmp_path):
    path = fx.Predictor(nn.Conv2d(3, 1, 1), ["a"]).save(tmp_path / "a")
    spec = {"architecture": "torch.nn:Identity", "n_classes": 1}
    stored = json.loads(encode_header(read_header(path))) | {"spec": spec}
    safetensors.torch.save_file(read_weights(path), path, {"fastai_ext": json.dumps(stored)})
    with pytest.raises(fx.CheckpointError, match="pass it as model="):
        fx.Predictor.load(path)


def test_newer_foreign_and_pickled_files_are_refused(tmp_path):
    path, newer = tmp_path / "a", {"fastai_ext": json.dumps({"format": 9})}
    for write, message in [
        (lambda: safetensors.torch.save_file({"a": torch.ones(1)}, path, newer), "format 9"),
        (lambda: safetensors.torch.save_file({}, path), "not a predictor"),
        (lambda: torch.save(nn.Identity(), path), "not a predictor"),
    ]:
        write()
        with pytest.raises(fx.CheckpointError, match=message):
            fx.Predictor.load(path)


@pytest.fixture(scope="module")
def release():
    path = FIXTURES / "release_1" / "predictor.safetensors"
    return encode_header(read_header(path)), read_weights(path)


def write_with(path, release, changes):
    """Save the release's tensors under its header, with a value set at each path of keys."""
    stored = json.loads(release[0])
    for (*parents, key), value in changes.items():
        reduce(operator.getitem, parents, stored)[key] = value
    safetensors.torch.save_file(release[1], path, {"fastai_ext": json.dumps(stored)})
    return path


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("spec", "options", "pyramid_width"), 10**9, "pyramid_width must be from 1 to 4096"),
        (
            ("spec", "options", "backbone_options"),
            {"layers": [10**9, 1, 1, 1]},
            "far larger|be built",
        ),
        (("spec", "options", "width"), 9, "other than that of its tensors"),
        (("spec", "n_classes"), 10**9, "not for its 6 classes"),
        (("preprocessing", "size"), 10**6, "preprocessing: .*size=1000000"),
        (("preprocessing", "std"), [1, 0, 1], "other than 0"),
    ],
)
def test_a_header_that_belies_its_tensors_is_refused(tmp_path, release, keys, value, message):
    with pytest.raises(fx.CheckpointError, match=rf"a\.safetensors.*({message})"):
        fx.Predictor.load(write_with(tmp_path / "a.safetensors", release, {keys: value}))


def test_a_mangled_header_predicts_or_is_refused(tmp_path, release):
    stored, rng = json.loads(release[0]), random.Random(0)
    places = [(key,) for key in stored] + [("classes", 0), ("palette", 0), ("palette", 0, 0)]
    places += [
        (part, key) for part in ("spec", "decision", "preprocessing") for key in stored[part]
    ]
    places += [("spec", "options", key) for key in (*stored["spec"]["options"], "new")]
    places += [("preprocessing", "mean", 0), ("preprocessing", "std", 0), ("preprocessing", "new")]
    values = [None, True, 0, -1, 1.5, 1e39, 10**400, math.nan, "", "\ud800", [], [[]], [1, 2], {}]
    refused = 0
    for keys in places:
        for value in rng.sample(values, 2):
            try:
                predictor = fx.Predictor.load(write_with(tmp_path / "a", release, {keys: value}))
                predictor.predict(torch.zeros(3, 8, 8))
            except fx.FastaiExtError:
                refused += 1
    assert len(places) < refused < 2 * len(places)
