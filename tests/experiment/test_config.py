import pytest

import fastai_ext as fx
from fastai_ext.checkpoints.policy import refused
from fastai_ext.experiment.config import changes, to_yaml


def load(folder, text, *overrides):
    (folder / "c.yaml").write_text(text, "utf-8")
    return fx.load_config(folder / "c.yaml", overrides)


def test_paths_follow_the_file_and_overrides_win(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    text = "\ufeffdata:\r\n  path: ../d\r\nmodel:\r\noptimizer: {lr: 1e-4}\r\nepochs: 3\r\n"
    config = load(tmp_path, text, "epochs=5", "model.weights=1e3", "augmentation.crop=[8, 9]")
    assert (config.data.path, config.model.weights) == (
        tmp_path.parent / "d",
        tmp_path.parent / "1e3",
    )
    assert (config.optimizer.lr, config.epochs, config.augmentation.crop) == (1e-4, 5, (8, 9))
    assert load(tmp_path, to_yaml(config)) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "epoch is not a key. Did you mean 'epochs'"),
        ("model: {bakbone: x}", "Did you mean 'model.backbone'"),
        ("lr: 1", "Did you mean 'optimizer.lr'"),
        ("callbacks: [{target: a.b, arg: 1}]", "Did you mean 'callbacks.0.args'"),
        ("callbacks: [{args: {}}]", "callbacks.0.target is missing"),
        ("precision: int8", "precision can't be 'int8'. Allowed: 'fp32', 'bf16' or 'fp16'"),
        ("data: {size: big}", "data.size can't be 'big'.*integer.*'auto' or 'native'"),
        ("epochs: 0", "epochs can't be 0. Allowed: greater than 0"),
        ("epochs: yes", "epochs can't be True"),
        ("optimizer: {lr: .nan}", "optimizer.lr can't be nan"),
        ("keep: some", "keep.*powers_of_two"),
        ("epochs: 1\nepochs: 2", "line 2: epochs is given twice"),
        ("data:\n\tsize: 1", "line 2.*spaces"),
        ("- a", "keys and values"),
    ],
)
def test_a_mistake_names_its_key_and_the_remedy(tmp_path, text, message):
    with pytest.raises(fx.ConfigError, match=message):
        load(tmp_path, text)


def test_code_is_found_beside_the_file_and_its_arguments_are_left_alone(tmp_path):
    (tmp_path / "mine.py").touch()
    text = "callbacks: [{target: mine.A, args: {target: mine.B}}]\nloss: {class_weights: none}"
    config = load(tmp_path, text)
    [callback] = config.callbacks
    assert (callback.target, callback.args) == (f"{tmp_path / 'mine.py'}:A", {"target": "mine.B"})
    assert config.loss.class_weights == "none"


def test_only_changes_that_alter_the_result_are_refused():
    free = ["data.workers=3", "data.cache_mb=1", "device=cpu", "keep=all"]
    changed = fx.load_config(None, [*free, "tensorboard=true", "compile=true", "optimizer.lr=1"])
    [change] = refused(changes(fx.load_config(), changed))
    assert change[:3] == ("optimizer.lr", 0.01, 1.0)
