"""The start-up hook, in fresh interpreters."""

import ast
import sysconfig

import pytest

from tests.processes import ROOT, output_of, python

OLD_SCRIPT = """
import random, numpy, torch
states = lambda: (random.getstate(), *numpy.random.get_state()[1], *torch.get_rng_state().tolist())
before, load = states(), torch.load
from fastai.vision import *

if __name__ == "__main__":
    assert states() == before and torch.load is load and np is numpy and not hasattr(np, "float")
    unused = {f"fastai_ext.compat.{name}" for name in ("dates", "tabular", "text")}
    assert not sys.modules.keys() & {*unused, "spacy", "nbconvert"} and callable(doc)
    root = Path(sys.argv[1])
    data = (ImageList.from_folder(root / "images").split_by_folder("train", "val").label_const("a")
            .transform(get_transforms(), size=8)
            .databunch(bs=4, num_workers=1, multiprocessing_context="spawn"))
    data.valid_dl = data.valid_dl.new(num_workers=0, multiprocessing_context=None)
    Learner(data, simple_cnn([3, 2])).fit_one_cycle(1)
"""


@pytest.mark.slow
def test_a_script_that_imports_only_fastai_trains_with_spawned_workers(tmp_path, scenes):
    (tmp_path / "old.py").write_text(OLD_SCRIPT)
    assert "train_loss" in output_of(python("old.py", scenes, cwd=tmp_path))


def test_the_hook_does_nothing_until_fastai_is_imported_and_can_be_turned_off(tmp_path):
    code = "import sys; print('FastaiFinder' in str(sys.meta_path), 'fastai_ext' in sys.modules)"
    assert output_of(python("-c", code, cwd=tmp_path)) == "True False\n"
    assert output_of(python("-c", code, cwd=tmp_path, FASTAI_EXT_COMPAT="0")) == "False False\n"


def test_importing_the_pack_installs_the_hook_where_the_pth_file_did_not_run():
    code = "import sys, fastai_ext; print('FastaiFinder' in str(sys.meta_path))"
    assert output_of(python("-S", "-c", code, PYTHONPATH=sysconfig.get_path("purelib"))) == "True\n"


def test_another_fastai_version_is_left_alone(tmp_path):
    (tmp_path / "fastai").mkdir()
    for name, text in {"__init__": "", "core": "", "version": "__version__ = '1.0.60'"}.items():
        (tmp_path / "fastai" / f"{name}.py").write_text(text)
    code = "import sys, fastai.core; print('fastai_ext' in sys.modules)"
    assert output_of(python("-c", code, cwd=tmp_path)) == "False\n"


def test_the_hook_imports_nothing_of_ours_but_compat():
    """import-linter can't read a module that is outside any package."""
    imported = set()
    for node in ast.walk(ast.parse((ROOT / "_fastai_ext_hook.py").read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(".".join(node.module.split(".")[:2]))
    assert imported == {"os", "sys", "typing", "fastai_ext.compat"}
