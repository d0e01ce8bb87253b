# Needs only Python. Each target installs what it needs into $(VENV).
# Grain has no build for a Python newer than that of .python-version.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
RUN ?= runs/$$(basename "$${TEXT:-quickstart}")
export TEXT

.PHONY: demo test gpu-compile lint reference bench accelerator torch

demo: $(VENV)/installed
	$(BIN)/jaxlm train quickstart.gin --output-dir "$(RUN)" $${TEXT:+--text "$$TEXT"}
	$(BIN)/jaxlm sample "$(RUN)" $(if $(TEXT),,--prompt 'def ') --max-new-tokens 600 --temperature 0.7

test: $(VENV)/installed-test
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# Compiles for GPUs, and needs none. The CUDA plugin takes 4 GB and complains at
# each start of JAX that it finds no card, so it gets an environment of its own.
gpu-compile:
	$(MAKE) .venv-cuda/installed-test-cuda VENV=.venv-cuda
	JAX_PLATFORMS=cpu .venv-cuda/bin/pytest --numprocesses 2 --dist loadgroup -m gpu_compile tests/costs/compiled $(ARGS)

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed-test
	$(BIN)/python docs/make_api.py > docs/api.md

bench: $(VENV)/installed-test
	$(BIN)/python benchmarks/run.py $(ARGS)

accelerator: $(VENV)/installed-test
	$(BIN)/python benchmarks/accelerator.py $(ARGS)

# The readers of our exports, apart from jaxlm. On Linux, PyPI's PyTorch brings
# gigabytes of CUDA with it, so this takes conda-forge's, which is newest for 3.13.
torch: .peers/torch/installed

.peers/torch/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.peers/torch" --channel conda-forge python=3.13 pytorch-cpu pip

.peers/torch/installed: | .peers/torch/bin/python
	$| -m pip install --quiet transformers trl peft gguf sentencepiece protobuf
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml setup.py | $(BIN)/pip
	@echo 'Installing jaxlm and JAX into $(VENV); this happens once.'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml setup.py | $(BIN)/pip
	@echo 'Installing jaxlm[$*] into $(VENV); this happens once.'
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/installed
