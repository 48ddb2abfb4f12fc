PYTHON ?= python3
MARKS ?= not slow
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint docs bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml envs/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: install
	$(BIN)/ckptflow run config/config.yaml

test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal -m '$(MARKS)' $(TESTS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint

docs: install
	$(BIN)/python docs/generate.py

bench: install
	$(BIN)/python -m benchmarks $(BENCH)
