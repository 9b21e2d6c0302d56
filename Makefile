PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OUT ?= runs/demo$(if $(DATA),-own)

.PHONY: demo test test-slow lint reference try-install

demo: $(VENV)/installed
	$(BIN)/burnish demo $(if $(DATA),"$(DATA)") --out "$(OUT)"

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m "not slow"

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 2 --dist loadfile -m slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

reference: $(VENV)/installed
	$(BIN)/python tools/reference.py docs/reference.md

# BORROW=1 takes torch from this checkout's environment, which saves gigabytes.
try-install: $(if $(BORROW),$(VENV)/installed)
	$(if $(BORROW),$(BIN)/python,$(PYTHON)) tools/try_install.py $(if $(BORROW),--borrow)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ $(VENV)/installed
