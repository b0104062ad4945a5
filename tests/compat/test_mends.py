import gc
import sys

import pytest

from fastai_ext.compat import registry
from tests.compat import symptoms
from tests.processes import ROOT, Child, output_of, python

NAMES = [mend.name for mend in registry.all_mends()]


def broken_then_mended(name, folder, scenes):
    assert "fastai" not in sys.modules
    gc.freeze()  # or every collection would copy the pages of the preloaded libraries
    mend, use = registry.all_mends()[NAMES.index(name)], getattr(symptoms, name)
    sources = (module for key, module in sys.modules.items() if key.startswith("fastai_ext.compat"))
    [listed] = [source.MENDS for source in sources if mend in getattr(source, "MENDS", ())]
    listed.pop(place := listed.index(mend))
    try:
        use(folder, scenes)
        was_broken = False
    except Exception:
        was_broken = True
    listed.insert(place, mend)
    for _ in range(2):
        registry.mend_imported_modules()
        use(folder, scenes)
    # On older libraries a symptom may be absent, and then its probe must say so.
    assert (name in registry._applied) == was_broken
    if hasattr(mend, "apply"):
        assert not mend.needed(sys.modules[mend.module])


@pytest.mark.parametrize("name", NAMES)
def test_a_mend_is_applied_just_where_its_symptom_shows(tmp_path, scenes, name):
    Child(tmp_path / "out.txt", broken_then_mended, name, tmp_path, scenes).succeeds()


def without_optional_packages():
    sys.modules.update(spacy=None, nbconvert=None, mlflow=None)
    states = registry.mend_states()
    assert [states[name] for name in ("solve", "qrnn_layers", "show_doc", "mlflow_tracker")] == [
        *("applied", "no spacy", "no nbconvert", "no mlflow")
    ]


def test_a_state_names_the_package_that_is_missing(tmp_path):
    assert Child(tmp_path / "out.txt", without_optional_packages).succeeds().output == ""


def test_every_mend_is_loaded_with_the_module_that_it_mends():
    assert all(mend in registry._mends_of_module(mend.module) for mend in registry.all_mends())


def test_the_manual_lists_every_mend():
    page = (ROOT / "docs" / "compatibility.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in page] == []


OLD_SCRIPT = """
import random, numpy, torch
states = lambda: (random.getstate(), *numpy.random.get_state()[1], *torch.get_rng_state().tolist())
before, load = states(), torch.load
from fastai.vision import *

if __name__ == "__main__":
    assert states() == before and torch.load is load and np is numpy and not hasattr(np, "float")
    unused = {f"fastai_ext.compat.{name}" for name in ("dates", "text_data", "qrnn", "notebooks")}
    assert not sys.modules.keys() & {*unused, "spacy", "nbconvert"} and callable(doc)
    root = Path(sys.argv[1])
    data = (ImageList.from_folder(root / "images").split_by_folder("train", "val").label_const("a")
            .transform(get_transforms(), size=8)
            .databunch(bs=4, num_workers=1, multiprocessing_context="spawn"))
    data.valid_dl = data.valid_dl.new(num_workers=0, multiprocessing_context=None)
    Learner(data, simple_cnn([3, 2])).fit_one_cycle(1)
"""


def test_a_script_that_imports_only_fastai_trains_with_spawned_workers(tmp_path, scenes):
    (tmp_path / "old.py").write_text(OLD_SCRIPT)
    assert "train_loss" in output_of(python("old.py", scenes, cwd=tmp_path))


def test_the_hook_does_nothing_until_fastai_is_imported_and_can_be_turned_off(tmp_path):
    code = "import sys; print('FastaiFinder' in str(sys.meta_path), 'fastai_ext' in sys.modules)"
    assert output_of(python("-c", code, cwd=tmp_path)) == "True False\n"
    assert output_of(python("-c", code, cwd=tmp_path, FASTAI_EXT_COMPAT="0")) == "False False\n"


def test_importing_the_pack_arms_the_hook_where_the_pth_file_did_not_run():
    code = "import sys, fastai_ext; print('FastaiFinder' in str(sys.meta_path))"
    assert output_of(python("-S", "-c", code)) == "True\n"


def test_another_fastai_version_is_left_alone(tmp_path):
    (tmp_path / "fastai").mkdir()
    for name, text in {"__init__": "", "core": "", "version": "__version__ = '1.0.60'"}.items():
        (tmp_path / "fastai" / f"{name}.py").write_text(text)
    code = "import sys, fastai.core; print('fastai_ext' in sys.modules)"
    assert output_of(python("-c", code, cwd=tmp_path)) == "False\n"
