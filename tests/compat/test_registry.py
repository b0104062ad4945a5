import gc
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
    sources = (module for key, module in sys.modules.items() if key.startswith("fastai_ext.compat"))
    [listed] = [source.PATCHES for source in sources if patch in getattr(source, "PATCHES", ())]
    listed.pop(place := listed.index(patch))
    try:
        use(folder, scenes)
        was_broken = False
    except Exception:
        was_broken = True
    listed.insert(place, patch)
    for _ in range(2):
        registry.patch_imported_modules()
        use(folder, scenes)
    # On older libraries a symptom may be absent, and then its probe must say so.
    assert (name in registry._applied) == was_broken
    assert not patch.after_import(sys.modules.get(patch.module))  # it is never applied twice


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


def test_every_patch_is_loaded_with_the_module_that_it_patches():
    for patch in registry.all_patches():
        assert patch in registry._patches_of_module(patch.module)


def test_the_manual_lists_every_patch():
    page = (ROOT / "docs" / "compatibility.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in page] == []
