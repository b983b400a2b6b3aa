# `make run` and `make test` build .venv when it is missing. PYTHON=python3 uses an existing environment instead.
ifdef PYTHON
ENVIRONMENT :=
else
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/.installed
endif
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: run test lint install

run: $(ENVIRONMENT)
	$(PYTHON) examples/quickstart.py

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

install: $(ENVIRONMENT)

.venv/.installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
