PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin
PACKAGING := setup.py requirements.txt fastai_ext_compat.pth

.PHONY: demo test test-slow test-floors test-cuda bench lint docs

demo: .venv/installed
	$(BIN)/fastai-ext demo --out $(OUT)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 -m slow

test-floors: .venv-floors/installed
	.venv-floors/bin/pytest -n 2 --dist worksteal

test-cuda: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No GPU found.')"
	$(BIN)/pytest -m cuda
	$(BIN)/fastai-ext doctor --train --device cuda
	$(MAKE) bench

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# Each lower bound becomes that very version.
.venv-floors/installed: $(PACKAGING)
	$(PYTHON) -m venv .venv-floors
	grep -ohE '[A-Za-z0-9_-]+>=[0-9.]+' requirements.txt setup.py | sed 's/>=/==/' > .venv-floors/floors.txt
	.venv-floors/bin/pip install -c .venv-floors/floors.txt -e ".[dev]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(PACKAGING) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: $(PACKAGING) | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch .venv/installed $@
