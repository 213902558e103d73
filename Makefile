PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-external lint gpu-check fault-check reference

demo: .venv/.product
	$(BIN)/peerward demo

# Tests with processes mostly wait, so there are more workers than cores.
PYTEST := PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m pytest
IN_PARALLEL := --numprocesses 4 --no-loadscope-reorder

test: .venv/.dev
	$(BIN)/python -m compileall -q peerward
	$(PYTEST) $(IN_PARALLEL) --dist loadfile -m "not slow and not external"

# Some tests run processes against deadlines of a few seconds, so they get the cores alone.
test-slow: .venv/.dev
	$(PYTEST) $(IN_PARALLEL) --dist worksteal -m "slow and not alone" tests/e2e
	$(PYTEST) -m alone tests/e2e

test-external: .venv/.dev .venv/.external
	$(PYTEST) -m external tests/e2e

gpu-check: .venv/.dev .venv/.external
	$(BIN)/python tests/device_check.py

fault-check: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m faults simulated 1 10000 2
	PYTHONPATH=tests $(BIN)/python -m faults grpc 1 70 6
	PYTHONPATH=tests $(BIN)/python -m faults gloo 1 30 6

reference: .venv/.dev
	$(BIN)/python docs/reference.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHON=$(PYTHON) protocol/generate.sh --check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.external: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[external]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	touch .venv/.product $@
