PYTHON ?= python3
BIN := .venv/bin
PINNED_PYTHON = python$(shell cat .python-version)
VENV_PYTHON ?= $(or $(shell command -v $(PINNED_PYTHON)),$(PYTHON))
OLDEST_PYTHON ?= $(PINNED_PYTHON)
OLDEST ?= .venv-oldest

# To get the newest torchvision, pip would replace a torch that is there. This names it as it is.
installed_torch = $$($(1) -m pip list --format=freeze | grep -E '^torch(vision)?==')

.PHONY: demo install test lint test-oldest gpu-check

demo: .venv/bin/lightning-tricks
	$(BIN)/lightning-tricks fit --config nf_resnet/digits

install:
	$(PYTHON) -m pip install ".$(if $(EXTRAS),[$(EXTRAS)])" $(call installed_torch,$(PYTHON))

test: lint
	$(BIN)/pytest -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m tests.oldest $(TESTS)

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check $(OPTIONS)

.venv/pyvenv.cfg:
	$(VENV_PYTHON) -m venv .venv

.venv/bin/lightning-tricks: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --editable . $(call installed_torch,$(BIN)/python)

.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --editable ".[dev]" $(call installed_torch,$(BIN)/python)
	touch $@

# It starts afresh, since uv keeps any version that a bound still allows.
$(OLDEST)/installed: pyproject.toml
	@test ! -e $(OLDEST) || test -e $(OLDEST)/pyvenv.cfg || { echo '$(OLDEST) exists, and is no virtual environment.'; exit 1; }
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install uv
	$(OLDEST)/bin/uv pip install --python $(OLDEST)/bin/python --resolution lowest-direct --editable ".[test]"
	touch $@
