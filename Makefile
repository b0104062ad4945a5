PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin
PACKAGING := setup.py requirements.txt fastai_ext_compat.pth

.PHONY: demo test test-slow test-cuda bench lint

demo: .venv/installed
	$(BIN)/fastai-ext demo --out $(OUT)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 -m slow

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(PACKAGING) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: $(PACKAGING) | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch .venv/installed $@
