import inspect
from typing import Annotated

import pytest

import fastai_ext as fx
from fastai_ext.experiment.facts import AddedLater, Fact
from fastai_ext.experiment.schema import KEYS, Section, earlier_values, keys_with, values_with


def test_every_key_has_a_description():
    assert [key for key, field in KEYS.items() if not field.description] == []


@pytest.mark.parametrize(
    ("fact", "function"),
    [(Fact.FOR_OPEN_DATASET, fx.open_dataset), (Fact.FOR_FIT_AND_LOG, fx.fit_and_log)],
)
def test_keys_that_are_passed_on_are_distinct_arguments(fact, function):
    values = values_with(fx.load_config(), fact)
    assert len(values) == len(keys_with(fact)) > 0
    assert values.keys() <= inspect.signature(function).parameters.keys()


def test_a_later_key_declares_its_value_for_older_configs():
    class Inner(Section):
        old: int = 1
        new: Annotated[int | None, AddedLater(None)] = 5

    class Outer(Section):
        inner: Inner = Inner()

    assert earlier_values(Outer) == {"inner.new": None}
