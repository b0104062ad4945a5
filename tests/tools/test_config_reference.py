import re

import yaml

import fastai_ext as fx
from tests.processes import ROOT
from tools.config_reference import COMMAND, reference_page


def test_the_page_is_up_to_date():
    assert (ROOT / "docs" / "config.md").read_text("utf-8") == reference_page(), f"Run: {COMMAND}"


def test_the_page_lists_every_key_with_its_default():
    keys, _ = reference_page().split("## Your own code")
    listed = {}
    for key, default in re.findall(r"^\| `(.+?)` \| .+? \| `(.+?)` \|", keys, re.MULTILINE):
        section, _, name = key.rpartition(".")
        (listed.setdefault(section, {}) if section else listed)[name] = yaml.safe_load(default)
    settled = {"lr": "auto", "backbone_lr_factor": "auto", "layer_decay": "auto"}
    defaults = fx.load_config().model_dump(mode="json")
    assert listed == defaults | {"optimizer": defaults["optimizer"] | settled}
