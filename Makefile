PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint reproduce bench

demo: .venv/installed
	$(BIN)/jaxcl run demo

test: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reproduce: .venv/installed
	$(BIN)/python experiments/reproduce.py

bench: .venv/installed
	$(BIN)/python benchmarks/compare.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
