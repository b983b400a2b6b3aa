# `make run` and `make test` build .venv when it is missing. PYTHON=python3 uses an existing environment instead.
ifdef PYTHON
ENVIRONMENT :=
ENGINES :=
else
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/.installed
ENGINES := .venv/engines/.installed
endif
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: run test lint install engines

run: $(ENVIRONMENT)
	$(PYTHON) examples/quickstart.py

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

install: $(ENVIRONMENT)

engines: $(ENGINES)

.venv/.installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# vLLM gets a folder of its own, which only tests/vllm_plugin puts on the path. Those tests skip without it.
.venv/engines/.installed: requirements-vllm.txt | .venv/.installed
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@
