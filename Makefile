PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_TORCH := torch==2.6.0
NEWEST_TORCH := torch

.PHONY: demo test lint bench test-versions test-oldest test-newest

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

demo: $(VENV)/.installed
	$(BIN)/trainsan demo

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

bench: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks

# Outside CI: each of these downloads several gigabytes. They have no Paddle, on purpose.
test-versions: test-oldest test-newest

.venv-%/.installed:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet '$(if $(filter oldest,$*),$(OLDEST_TORCH),$(NEWEST_TORCH))' \
		accelerate build hatchling hypothesis lightning pytest scikit-learn torchdata transformers -e .
	touch $@

test-oldest test-newest: test-%: .venv-%/.installed
	OMP_NUM_THREADS=1 .venv-$*/bin/pytest -q tests/torch_backend tests/stacks tests/launch tests/bundle
