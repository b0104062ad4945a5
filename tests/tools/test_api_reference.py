import inspect
import re

import pytest

import fastai_ext as fx
from tests.processes import ROOT
from tools.api_reference import COMMAND, GROUPS, api_page


@pytest.fixture(scope="module")
def entries():
    parts = re.split(r"^### (\w+)\n", api_page(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_page_is_up_to_date():
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == api_page(), f"Run: {COMMAND}"


def test_every_public_name_is_in_one_group():
    assert sorted(name for group in GROUPS for name in group.names.split()) == sorted(fx.__all__)


def test_each_signature_reads_back_as_the_real_one(entries):
    checked = 0
    for name, entry in entries.items():
        if shown := re.match(r"\n```py\n(.*?)\n```", entry, re.DOTALL):
            # A default that is shown as code stands for any value here.
            header = re.sub(r"=(min\(.*?\)|[A-Z]\w+\.\w+|[A-Z_]{2,}\b)", "=...", shown[1])
            exec(f"def {header}: ...", names := {})
            real = inspect.signature(getattr(fx, name)).parameters.values()
            found = inspect.signature(names[name]).parameters.values()
            for own, wanted in zip(found, real, strict=True):
                assert (own.name, own.kind) == (wanted.name, wanted.kind)
                assert own.default is ... or own.default == wanted.default
            checked += 1
    assert checked > 80


def test_a_default_that_follows_the_machine_is_shown_as_code(entries):
    assert "num_workers=min(" in entries["segmentation_bunch"]


def test_members_are_listed_without_hooks_and_internals(entries):
    assert "#### Predictor.predict" in entries["Predictor"]
    assert "`.miou`" in entries["ConfusionMatrix"]
    assert "layer_groups" in entries["UPerNet"]  # from a base that isn't public
    assert not re.search(r"\.(on_|prepare)", entries["Checkpointer"])
