PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable

.PHONY: demo test test-versions test-oldest test-newest lint

demo: $(VENV)/.core
	$(BIN)/meshfuse demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 -m "not timed"
	$(BIN)/pytest -m timed

# The tests with the oldest and the newest supported versions, each in an environment of its own.
test-versions: test-oldest test-newest

test-oldest test-newest: test-%:
	$(MAKE) test VENV=build/venv-$* CONSTRAINTS=constraints-$*.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.core
