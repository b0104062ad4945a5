import json

import pytest
import safetensors.torch
import torch
from torch import nn

import fastai_ext as fx
from fastai_ext.inference.predictor_file import encode_predictor, read_predictor
from tests.processes import FIXTURES


def test_a_file_of_the_first_release_is_written_again_byte_for_byte():
    path = FIXTURES / "release_1" / "predictor.safetensors"
    header, tensors = read_predictor(path)
    assert (header.spec.architecture, header.spec.options["width"]) == ("upernet", 8)
    assert encode_predictor(header, tensors) == path.read_bytes()


def test_a_header_cannot_name_code_to_build(tmp_path):
    path = fx.Predictor(nn.Conv2d(3, 1, 1), ["a"]).save(tmp_path / "a")
    header, tensors = read_predictor(path)
    stored = header.to_dict() | {"custom": {"target": "torch.nn:Identity", "n_classes": 1}}
    safetensors.torch.save_file(tensors, path, {"fastai_ext": json.dumps(stored)})
    with pytest.raises(fx.CheckpointError, match="pass it as model="):
        fx.Predictor.load(path)


def test_newer_foreign_and_pickled_files_are_refused(tmp_path):
    path, newer = tmp_path / "a", {"fastai_ext": json.dumps({"format": 9})}
    for write, message in [
        (lambda: safetensors.torch.save_file({}, path, newer), "format 9"),
        (lambda: safetensors.torch.save_file({}, path), "not a predictor"),
        (lambda: torch.save(nn.Identity(), path), "not a predictor"),
    ]:
        write()
        with pytest.raises(fx.CheckpointError, match=message):
            fx.Predictor.load(path)
