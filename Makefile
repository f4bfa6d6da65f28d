PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
EXTRA ?= cuda

.PHONY: accelerator demo test test-slow lint site

demo: $(VENV)/.installed
	$(BIN)/dare sweep

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

# EXTRA is cuda, cuda12 or tpu.
accelerator: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$(EXTRA)]"
	$(BIN)/python experiments/accelerator.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pages link to files outside docs/, so all are gathered first, in the layout of the repository.
site: $(VENV)/.dev
	rm -rf build/pages && mkdir -p build/pages/experiments
	cp -R README.md CHANGELOG.md CONTRIBUTING.md CITATION.cff docs figures build/pages
	cp -R experiments/notebooks build/pages/experiments
	$(BIN)/mkdocs build --strict

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
