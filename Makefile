PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
MARKS ?= not full
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: run test test-all lint smoke bench bench-dpo bench-callback gpu-check test-torch

run: $(READY)
	$(BIN)/python -m recipes.squad --data sample $(ARGS)

# One thread a worker: the models are tiny, and most of the time goes to tracing and importing.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "$(MARKS)" $(ARGS)

test-all:
	$(MAKE) --no-print-directory test MARKS=

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

smoke: $(READY)
	$(BIN)/python -m recipes.smoke $(ARGS)

# TRL goes to a folder of its own, since only these benchmarks need it.
bench: MODULE = compare
bench-dpo: MODULE = dpo
bench bench-dpo: $(READY)
	@test -n "$(DATA)" || { echo "Give the data: make $@ DATA=xquad.en.json"; exit 2; }
	test -d $(VENV)/trl || $(BIN)/pip install --quiet --no-deps --target $(VENV)/trl 'trl==1.20.0'
	PYTHONPATH=$(VENV)/trl $(BIN)/python -m benchmarks.$(MODULE) "$(DATA)" $(ARGS)

bench-callback: $(READY)
	$(BIN)/python -m benchmarks.callback $(ARGS)

# Installs nothing: it is meant for a GPU machine with no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# The callback's tests on another torch: make test-torch TORCH=2.11.0
test-torch:
	$(MAKE) test-all VENV=.venv-torch$(TORCH) ARGS=tests/jit

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
