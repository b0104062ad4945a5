import inspect

import pytest

import fastai_ext as fx
from fastai_ext.config.schema import KEYS, KeyTag, keys_with, values_with


def test_every_key_has_a_description():
    assert [key for key, field in KEYS.items() if not field.description] == []


@pytest.mark.parametrize(
    ("tag", "function"),
    [(KeyTag.FOR_OPEN_DATASET, fx.open_dataset), (KeyTag.FOR_FIT_AND_LOG, fx.fit_and_log)],
)
def test_keys_that_are_passed_on_are_distinct_arguments(tag, function):
    values = values_with(fx.load_config(), tag)
    assert len(values) == len(keys_with(tag)) > 0
    assert values.keys() <= inspect.signature(function).parameters.keys()
