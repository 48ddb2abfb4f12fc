PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml envs/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: install
	$(BIN)/snakemake --cores 8 --quiet rules -- convert_all
	@echo "The results are in $(CURDIR)/results; open report.html there."

test: install
	$(BIN)/pytest --numprocesses auto --dist worksteal $(TESTS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint

bench: install
	$(BIN)/python -m benchmarks $(BENCH)
