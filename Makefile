PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pip compiles nothing, since few modules are ever imported, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-lint demo test test-thorough test-wine test-arm lint

install: $(VENV)/.installed

install-lint: $(VENV)/.installed-lint

demo: install
	$(BIN)/ranvier train demo/positions.bf --recipe demo/recipe.toml --out runs/demo --overwrite
	$(BIN)/ranvier export runs/demo runs/demo/network.bin --format bullet --data demo/positions.bf

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 10 -ra

test-thorough:
	RANVIER_THOROUGH=1 $(MAKE) test

test-wine:
	bash tests/wine.sh --numprocesses auto --maxprocesses 4 --dist worksteal -ra

test-arm:
	bash tests/arm.sh --numprocesses auto --maxprocesses 4 --dist worksteal -ra

lint: install-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[$*]'
	touch $@ $(VENV)/.installed
