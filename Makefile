PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint test-oldest system-packages

demo: $(VENV)/.demo
	rm -rf runs/downsampler
	autotune run targets/downsampler/target.yaml

test: lint system-packages
	pytest -n 3 --dist loadgroup --durations 10

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# The tests again, on the oldest Python and the oldest dependencies that pyproject.toml declares.
OLDEST_PYTHON ?= python3.10
test-oldest: system-packages
	$(MAKE) PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest PINS="$$($(PYTHON) tests/support/oldest.py)" .venv-oldest/.dev
	PATH="$(abspath .venv-oldest)/bin:$$PATH" pytest -n 3 --dist loadgroup

system-packages:
	tests/support/system-packages.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[mindspore]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0 $(PINS) -e '.[mindspore,postgres,dev]'
	touch $@
