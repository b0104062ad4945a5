import pytest

import fastai_ext as fx
from tests.release.interface import breaks, listed, unlisted


def test_everything_that_was_offered_still_is():
    assert breaks(listed()) == []


def test_everything_that_is_offered_is_listed():
    assert unlisted(listed()) == [], "Add them with `python -m tests.release.interface`."


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda x, multiple: 0, "lost: name round2nearest_multiple takes p"),
        (lambda p, x: 0, "lost: name round2nearest_multiple takes p at 1"),
        (lambda x, p, *, up: 0, "newly required: name round2nearest_multiple takes up"),
    ],
)
def test_a_changed_signature_is_noticed(monkeypatch, changed, expected):
    monkeypatch.setattr(fx, "round2nearest_multiple", changed)
    assert expected in breaks(listed())


def test_a_new_option_is_no_break(monkeypatch):
    monkeypatch.setattr(fx, "round2nearest_multiple", lambda x, p=32, *, up=True: 0)
    assert breaks(listed()) == []
