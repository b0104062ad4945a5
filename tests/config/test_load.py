import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastai_ext as fx
from fastai_ext.config.load import to_yaml, with_values
from fastai_ext.config.migrations import VERSION
from fastai_ext.config.schema import KEYS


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


def test_a_choice_may_be_in_any_letter_case_and_other_text_keeps_its_own(tmp_path):
    text = "precision: BF16\noptimizer: {name: AdamW, lr: Auto}\ndata: {size: Native}\n"
    assert load(tmp_path, text) == load(tmp_path, text.lower())
    config = load(tmp_path, "data: {images: Auto}\nloss: {class_weights: Auto}\n")
    assert (config.data.images, config.loss.class_weights) == ("Auto", tmp_path / "Auto")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "epoch is not a key. Did you mean 'epochs'"),
        ("model: {bakbone: x}", "Did you mean 'model.backbone'"),
        ("lr: 1", "Did you mean 'optimizer.lr'"),
        ("callbacks: [{target: a.b, arg: 1}]", "Did you mean 'callbacks.0.args'"),
        ("callbacks: [{args: {}}]", "callbacks.0.target is missing"),
        ("precision: int8", "precision can't be 'int8'. Allowed: 'auto', 'fp32', 'bf16' or 'fp16'"),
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


@pytest.mark.parametrize("version", [VERSION + 1, "0", "two", "true"])
def test_a_config_of_an_unknown_version_is_refused(tmp_path, version):
    with pytest.raises(fx.ConfigError, match=f"version must be from 1 to {VERSION}.*upgrade"):
        load(tmp_path, f"version: {version}")


def test_a_stored_configs_tensorboard_becomes_a_tracker(tmp_path):
    assert load(tmp_path, "tensorboard: true").trackers == ["tensorboard"]
    assert load(tmp_path, "tensorboard: false").trackers == []


def repeating(level):
    return f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]"


ODDITIES = {
    "aliases repeat": "{a0: &a0 x, " + ", ".join(map(repeating, range(1, 12))) + "}",
    "aliases repeat over": f"[&a {'x' * 60_000}, *a, *a]",
    "contains itself": "&a {x: *a}",
    "nested": "[" * 2000 + "]" * 2000,
    "nested over": "[&a0 x, " + ", ".join(f"&a{n + 1} [*a{n}]" for n in range(40)) + "]",
    "no valid date": "2024-13-45",
    "no valid int": "0x" + "f" * 5000,
    "no valid bool": "!!bool maybe",
    "no valid float": "!!float ''",
    "unhashable": "{[1]: 2}",
    "constructor": "!!python/name:os.getcwd ''",
    "Write YAML": '"\\UFFFFFFFF"',
    "unacceptable character": "a\x1b",
    "may have 1,048,576": "x" * 2**21,
}


@pytest.mark.parametrize("message", ODDITIES)
def test_odd_yaml_is_refused_briefly_in_a_file_and_in_an_override(tmp_path, message):
    with pytest.raises(fx.ConfigError, match=f"c.yaml.*{message}") as in_file:
        load(tmp_path, f"monitor: {ODDITIES[message]}")
    with pytest.raises(fx.ConfigError, match=f"monitor=.*{message}") as typed:
        fx.load_config(None, [f"monitor={ODDITIES[message]}"])
    for error in (in_file, typed):
        assert str(error.value).isprintable()
        assert len(str(error.value)) < 500


def test_a_mistake_names_the_file_only_if_it_is_there(tmp_path):
    with pytest.raises(fx.ConfigError) as error:
        load(tmp_path, "epochs: 0", "seed=-1")
    in_file, typed = str(error.value).splitlines()
    assert in_file.startswith(f"{tmp_path / 'c.yaml'}: epochs")
    assert typed.startswith("seed can't")


def test_aliases_and_merges_work_within_the_limits(tmp_path):
    text = "callbacks: [&one {target: a.B, args: {n: 1}}, {<<: *one, target: a.C}]"
    assert [code.args for code in load(tmp_path, text).callbacks] == [{"n": 1}] * 2


TRAPS = ["1e3", "2E5", "1.e-3", "null", "no", "2024-13-45", "1:30", "=", "<<", "a\x85b", " \u2028"]
NAMES = st.sampled_from(TRAPS) | st.text(max_size=6)
ARGUMENTS = st.recursive(
    NAMES | st.none() | st.integers() | st.floats(allow_nan=False) | st.dates() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(NAMES | st.integers(), inner),
    max_leaves=5,
)


@settings(max_examples=20)
@given(st.lists(NAMES), st.dictionaries(NAMES, ARGUMENTS, max_size=3), st.binary(max_size=6))
def test_a_config_that_we_wrote_reads_back_the_same(tmp_path_factory, names, arguments, name):
    folder = tmp_path_factory.getbasetemp()
    values = {
        "data.path": folder / os.fsdecode(b"caf\xe9" + name.translate(None, b"/\0")),
        "data.classes": names + TRAPS,
        "data.label_map": {7: None},
        "callbacks": [{"target": "a:B", "args": arguments}],
    }
    config = with_values(fx.load_config(), values)
    assert load(folder, to_yaml(config)) == config


SCRAPS = st.sampled_from(
    [
        *"[]{}:,-?*&!|>'\"%#~\n\t\0 ",
        *("&a ", "*a", "<<: ", "1: ", "null: ", "~/", ".inf", "1e999", "9" * 30, "0000-00-00"),
        *("!!set ", "!!binary ", "!!omap ", "!!timestamp ", "!!int ", "!!map ", "!!str ", "---\n"),
        *('"\\0"', '"\\udce9"', '{"\\udce9": 1}', "{target: 1}", "[[]]", "{1: 2}", "x" * 300),
    ]
)
GIBBERISH = st.lists(SCRAPS, min_size=1, max_size=3).map("".join)


@settings(max_examples=100)
@given(st.sampled_from([*KEYS, "data", "model.custom.target", "1", ""]), GIBBERISH, st.booleans())
def test_a_mangled_config_is_read_or_refused(tmp_path_factory, key, value, is_key):
    text = "".join(f"\n{' ' * depth}{name}:" for depth, name in enumerate(key.split(".")))
    text = f"{value}: {key}" if is_key else f"{text} {value}"
    with suppress(fx.ConfigError):
        to_yaml(load(tmp_path_factory.getbasetemp(), text))
    with suppress(fx.ConfigError):
        to_yaml(fx.load_config(None, [f"{value}={key}" if is_key else f"{key}={value}"]))


def test_a_no_break_space_that_breaks_the_file_is_named(tmp_path):
    with pytest.raises(fx.FastaiExtError, match="Line 2 has a no-break space"):
        load(tmp_path, "data:\n  fold:\xa02/5\n  group: a\n")
