PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Modules are compiled once, when first imported. Most of what is installed never is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-oldest system-packages

demo: $(VENV)/.demo
	rm -rf runs/downsampler
	autotune run targets/downsampler/target.yaml

test:
	$(MAKE) --jobs 2 lint system-packages
	pytest -n 3 --dist loadgroup --durations 10

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# The tests again, on the oldest Python and dependencies that pyproject.toml allows. Those that need MindSpore or
# PyTorch are left out: the frameworks live in the trainer's interpreter, not in ours.
OLDEST_PYTHON ?= python3.10
OLDEST ?= .venv-oldest
NEED_A_FRAMEWORK := tests/kit/attach_mindspore tests/kit/attach_torch tests/kit/test_demos.py \
	tests/kit/test_mindspore.py tests/kit/test_torch.py tests/probe tests/cli/test_probe.py \
	tests/compare/test_commands.py tests/compare/test_findings.py tests/driver/test_attach.py \
	tests/export/test_source.py tests/stacks/test_huggingface_trainer.py tests/worker/test_launchers.py
test-oldest: $(OLDEST)/.pinned system-packages
	PATH="$(abspath $(OLDEST))/bin:$$PATH" pytest -n 3 --dist loadgroup \
		$(addprefix --ignore ,$(NEED_A_FRAMEWORK)) -k 'not mindspore_demo and not needs_torch'

system-packages:
	tests/support/system-packages.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e '.[mindspore]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0 -e '.[mindspore,postgres,test,dev]'
	touch $@

$(OLDEST)/.pinned: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-compile $$($(PYTHON) tests/support/oldest.py) -e '.[postgres,test]'
	touch $@
