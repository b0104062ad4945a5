import gc
import importlib
import sys

import pytest

from fastai_ext.compat import registry
from tests.compat import symptoms
from tests.processes import ROOT, Child

NAMES = [patch.name for patch in registry.all_patches()]


def broken_then_patched(name, folder, scenes):
    assert "fastai" not in sys.modules
    gc.freeze()  # or every collection would copy the pages of the preloaded libraries
    patch, use = registry.all_patches()[NAMES.index(name)], getattr(symptoms, name)
    every_patch = registry.all_patches
    registry.all_patches = lambda parts: [other for other in every_patch(parts) if other != patch]
    try:
        use(folder, scenes)
        was_broken = False
    except Exception:
        was_broken = True
    registry.all_patches = every_patch
    for _ in range(2):
        registry.patch_imported_modules()
        use(folder, scenes)
    # On older libraries a symptom may be absent, and then its probe must say so.
    assert registry.state_of(patch) == ("applied" if was_broken else "not needed")


@pytest.mark.parametrize("name", NAMES)
def test_a_patch_is_applied_just_where_its_symptom_shows(tmp_path, scenes, name):
    Child(tmp_path / "out.txt", broken_then_patched, name, tmp_path, scenes).succeeds()


def without_optional_packages():
    sys.modules.update(spacy=None, nbconvert=None, mlflow=None)
    states = registry.patch_states()
    assert [states[name] for name in ("solve", "qrnn_layers", "show_doc", "mlflow_tracker")] == [
        *("applied", "no spacy", "no nbconvert", "no mlflow")
    ]


def test_a_state_names_the_package_that_is_missing(tmp_path):
    assert Child(tmp_path / "out.txt", without_optional_packages).succeeds().output == ""


def patched_once():
    from fastai import basic_train

    get_preds = basic_train.get_preds
    registry.patch_imported_modules()
    assert basic_train.get_preds is get_preds
    # Running a module again undoes its patches, so they are applied again.
    assert importlib.reload(basic_train).get_preds.__wrapped__ is not get_preds


def test_a_patch_is_applied_once_each_time_that_its_module_runs(tmp_path):
    Child(tmp_path / "out.txt", patched_once).succeeds()


def test_every_patch_is_loaded_with_the_module_that_it_patches():
    for part in ("fastai.vision", "fastai.tabular", "fastai.text"):
        assert all(patch.module.startswith(part) for patch in registry.all_patches([part]))


def test_the_manual_lists_every_patch():
    page = (ROOT / "docs" / "patches.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in page] == []
