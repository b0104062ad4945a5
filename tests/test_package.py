import ast
import re
from pathlib import Path

import pytest

import fastai_ext as fx
from tests.processes import ROOT, output_of, python


def test_import_and_help_load_no_heavy_library():
    code = """if 1:
        import sys, fastai_ext.cli
        try: fastai_ext.cli.main(["train", "--help"])
        except SystemExit: print({"torch", "numpy", "fastai", "pydantic"} & set(sys.modules))"""
    assert output_of(python("-c", code)).endswith("set()\n")


def test_every_public_name_loads_is_seen_by_type_checkers_and_is_documented():
    stub = ast.parse(Path(fx.__file__).with_suffix(".pyi").read_text())
    # To a type checker, a stub exports only what it imports with `as`.
    exported = {node.asname for node in ast.walk(stub) if isinstance(node, ast.alias)}
    assert exported == set(fx.__all__) == set(dir(fx)) - {"__version__"}
    assert all(getattr(fx, name).__doc__ for name in fx.__all__)
    manual = " ".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert set(fx.__all__) - set(re.findall(r"\w+", manual)) == set()


def test_an_unknown_name_gets_pythons_usual_error():
    with pytest.raises(AttributeError, match="module 'fastai_ext' has no attribute 'Upernet'"):
        _ = fx.Upernet
