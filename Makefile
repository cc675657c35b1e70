# Needs only Python 3.11 or later. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as jax==0.10.2.
PINS ?=
# The command that installs into the environment whose Python is $(1).
INSTALL ?= $(1) -m pip install --quiet
BIN := $(VENV)/bin
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-all test-cuda test-tpu test-installs lint bench

demo: $(VENV)/.installed
	$(BIN)/python recipes/resume_demo.py

# At most five minutes on two cores. Mark a test `slow` if it takes over two seconds.
test: $(VENV)/.installed
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed
	$(BIN)/python $(PYTEST) -m slow

test-all: $(VENV)/.installed
	$(BIN)/python $(PYTEST)

# With NVIDIA's and Google's compilers, for x86 Linux. No accelerator is needed.
test-cuda: $(VENV)-cuda/.installed
	$(VENV)-cuda/bin/python $(PYTEST) tests/ahead/test_gpus.py tests/native/test_cuda.py

test-tpu: $(VENV)-tpu/.installed
	$(VENV)-tpu/bin/python $(PYTEST) tests/ahead

test-installs:
	PYTHON="$(PYTHON)" .ci/installs

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# About two hours on two cores, half of it the deep starts. Plots go to runs/bench. ejit takes part on Python 3.11.
# TORCH_PYTHON is an interpreter that has torch and NumPy.
TORCH_PYTHON ?= python3
bench: $(VENV)/.plotting
	for name in calls saves loading rewriting rolling tuned searches budgets sharding profiling watching starts; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done
	$(BIN)/python benchmarks/pytorch.py --torch-python $(TORCH_PYTHON)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(call INSTALL,$(BIN)/python) --editable ".[test]" $(PINS)
	$(BIN)/python -m compileall -q perfkit
	touch $@

$(VENV)-cuda/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)-cuda
	$(call INSTALL,$(VENV)-cuda/bin/python) --editable ".[test,cuda]" "jax-cuda13-plugin<0.12.2" $(PINS)
	touch $@

$(VENV)-tpu/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)-tpu
	$(call INSTALL,$(VENV)-tpu/bin/python) --editable ".[test,tpu]" $(PINS)
	touch $@

$(VENV)/.linters: $(VENV)/.installed
	$(call INSTALL,$(BIN)/python) --editable ".[lint]" $(PINS)
	touch $@

$(VENV)/.plotting: $(VENV)/.installed
	$(call INSTALL,$(BIN)/python) --editable ".[bench]" $(PINS)
	touch $@
