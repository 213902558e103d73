PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check fault-check

demo: .venv/.product
	$(BIN)/peerward demo

# Files go out in order, so the long ones with processes come first and short ones fill the end.
# Some schedules run many processes against deadlines of a few seconds, so they get the cores alone.
# tests/sitecustomize.py makes Python start faster, and threads that spin would hold up other tests.
test: export PYTHONPATH = $(CURDIR)/tests
test: export OMP_WAIT_POLICY = PASSIVE
test: .venv/.dev
	$(BIN)/python -m compileall -q peerward
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not alone"
	$(BIN)/python -m pytest -m alone tests/e2e/test_fault_schedules.py

gpu-check: .venv/.dev
	$(BIN)/python tests/device_check.py

fault-check: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m faults simulated 1 10000 2
	PYTHONPATH=tests $(BIN)/python -m faults grpc 1 70 6
	PYTHONPATH=tests $(BIN)/python -m faults gloo 1 30 6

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

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	touch .venv/.product $@
