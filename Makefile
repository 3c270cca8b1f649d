PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable

.PHONY: demo quick test test-versions test-oldest test-newest lint hooks

demo: $(VENV)/.core
	$(BIN)/meshfuse demo

# Whole networks through the rules and the kernels, and the passes that are quick to test.
QUICK := tests/compiler/test_table.py tests/graph/test_analysis.py tests/diagnostics/test_explain.py \
	tests/passes/test_message_passing.py \
	tests/passes/simplify/test_dedupe.py tests/passes/simplify/test_split_linear.py

quick: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 $(QUICK)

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

hooks: $(VENV)/.dev
	$(BIN)/pre-commit install

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.core
