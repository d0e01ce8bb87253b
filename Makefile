# Needs only Python 3.11 or newer. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN ?= runs/$$(basename "$${TEXT:-quickstart}")
export TEXT

.PHONY: demo test lint reference bench accelerator

demo: $(VENV)/installed
	$(BIN)/jaxlm train quickstart.gin --output-dir "$(RUN)" $${TEXT:+--text "$$TEXT"}
	$(BIN)/jaxlm sample "$(RUN)" $(if $(TEXT),,--prompt 'def ') --max-new-tokens 600 --temperature 0.7

test: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 $(ARGS)

lint: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python docs/make_api.py > docs/api.md

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

# The tests mostly compile, so they share the device; the timings have it alone.
accelerator: $(VENV)/installed
	$(BIN)/pytest --numprocesses auto -m 'accelerator and not slow'
	$(BIN)/python benchmarks/run.py --rounds 1 --only gpu_gpt2 gpu_llama gpu_reformer $(ARGS)

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	@echo 'Installing jaxlm and JAX into $(VENV); this happens once.'
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
