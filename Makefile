# Each target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
TFX_VENV ?= .venv-tfx
export TF_CPP_MIN_LOG_LEVEL = 2

.PHONY: demo test lint test-tfx

demo: $(VENV)/ready
	$(VENV)/bin/keras-advdetect demo

# The tests run side by side, and TensorFlow's threads would only compete for the cores.
test test-tfx: export TF_NUM_INTRAOP_THREADS = 1

test: $(VENV)/ready
	$(VENV)/bin/pytest -n 2 --dist loadfile --ignore tests/pipeline

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test-tfx: $(TFX_VENV)/ready
	$(TFX_VENV)/bin/python -m pytest tests/test_backend.py tests/pipeline

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check uv

$(VENV)/ready: pyproject.toml | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python --editable '.[test,lint]'
	touch $@

$(TFX_VENV)/ready: pyproject.toml scripts/tfx-environment | $(VENV)/bin/uv
	scripts/tfx-environment $(VENV)/bin/uv $(TFX_VENV)
	touch $@
