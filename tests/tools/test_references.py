import re

import pytest
import yaml

import fastai_ext as fx
from tests.processes import ROOT
from tools import command_reference
from tools.__main__ import PAGES
from tools.config_reference import reference_page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_generated_page_is_up_to_date(page):
    assert page.read_text("utf-8") == PAGES[page](), "Run: python -m tools"


def test_the_api_page_has_every_public_name_once():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: fastai_ext\.(\w+)$", page, re.MULTILINE)) == sorted(fx.__all__)


def test_each_command_is_listed_with_the_flags_of_its_help(cli, capsys):
    _, *parts = re.split(r"^## (.+)", command_reference.reference_page(), flags=re.MULTILINE)
    assert {"train", "find-lr", "doctor"} < set(parts[::2])
    for name, section in zip(parts[::2], parts[1::2], strict=True):
        with pytest.raises(SystemExit):
            cli(name, "--help")
        shown = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
        assert set(re.findall(r"^\| `(--[\w-]+)", section, re.MULTILINE)) == {*shown} - {"--debug"}


def test_the_config_page_lists_every_key_with_its_default():
    keys, _ = reference_page().split("## Your own code")
    listed = {}
    for key, default in re.findall(r"^\| `(.+?)` \| .+? \| `(.+?)` \|", keys, re.MULTILINE):
        section, _, name = key.rpartition(".")
        (listed.setdefault(section, {}) if section else listed)[name] = yaml.safe_load(default)
    settled = {"lr": "auto", "backbone_lr_factor": "auto", "layer_decay": "auto"}
    defaults = fx.load_config().model_dump(mode="json")
    assert listed == defaults | {"optimizer": defaults["optimizer"] | settled}
