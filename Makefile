PYTHON ?= python3
VENV ?= .venv
# The share of each case's samples that gpu-report uses.
SCALE ?= 1
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# Workers start far apart in the suite, so that they seldom compile the same kernel at once.
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# "cuda12" or "cuda13" where there is an NVIDIA driver. Newer drivers run CUDA 13 programs.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
CUDA_EXTRA := $(if $(filter-out 10 11,$(CUDA_MAJOR)),$(if $(filter 12,$(CUDA_MAJOR)),cuda12,cuda13))
comma := ,
WITH_CUDA := $(if $(CUDA_EXTRA),$(comma)$(CUDA_EXTRA))

.PHONY: demo test test-slow lint bench gpu-report

demo: $(VENV)/.has-plot
	$(BIN)/gpucluster demo $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile

bench: $(VENV)/.has-bench
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*$(WITH_CUDA)]'
	touch $@

gpu-report: $(VENV)/.has-test
	$(BIN)/python -m bench --suite gpu --with-tests --within 900 --timeout 30 \
		--scale $(SCALE) --json $(if $(filter 1,$(SCALE)),bench/results,$(VENV))/gpu.json $(ARGS)
